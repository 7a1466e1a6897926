"""A fault's cause may quote a server, a row or a model, so Temporal is told only where it is."""

import re

from cachetools import TTLCache

from perdure.core.errors import DamagedJournal, FaultKind
from perdure.core.types import Failure
from perdure.journal.episode import EpisodeState
from perdure.journal.files import Files, digest_of

OWN_WORDS = (FaultKind.JOURNAL_UNAVAILABLE, FaultKind.JOURNAL_DAMAGED, FaultKind.WRONG_WORKER)
"""These tell only of files and workers, and arise just when the journal is no place for them."""
_ON_RECORD = "The cause is on record: see `perdure show`."
_POINTER = re.compile(r"\w+, whose cause is in the journal at [\w-]+/files/([0-9a-f]{32})")

# An outage gives every episode the same cause, over and over.
_stored: TTLCache[tuple[str, str, str], bool] = TTLCache(1024, ttl=60)


async def put_away(files: Files, failure: Failure) -> str:
    """The words that stand for the cause in Temporal. Raises OSError."""
    data = failure.cause.encode()
    if (key := (files.store.url, files.run, digest_of(data))) not in _stored:
        await files.put(data)
        _stored[key] = True
    return f"{failure.kind}, whose cause is in the journal at {files.run}/files/{key[2]}"


async def spelt_out(files: Files, text: str) -> str:
    """Words from Temporal, with the cause that they point to, if they point to one."""
    if not (found := _POINTER.search(text)):
        return text
    try:
        return text.replace(found[0], (await files.get(found[1])).decode())
    except DamagedJournal:
        return text


def without_cause(failure: Failure | None) -> Failure | None:
    """For a failure that the episode's records already hold."""
    if failure is None or failure.kind in OWN_WORDS:
        return failure
    return failure.model_copy(update={"cause": _ON_RECORD})


async def with_cause(files: Files, episode: EpisodeState, failure: Failure) -> Failure:
    """A failure that has been through Temporal, as it was before."""
    if failure.cause == _ON_RECORD:
        return episode.failure or failure
    return failure.model_copy(update={"cause": await spelt_out(files, failure.cause)})
