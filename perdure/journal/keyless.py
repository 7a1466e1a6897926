"""Removing any key that a tool, a server or a program has put into a step's record."""

import json
from typing import Any

from perdure.core import keys
from perdure.core.log import log, said_lately
from perdure.journal.delta import diff, patched
from perdure.journal.episode import EpisodeState
from perdure.journal.record import Record, Seeded, ToolRan


def keyless(record: Record, episode: EpisodeState) -> Record:
    """Give the record without its keys. `episode` is what it is about to be added to."""
    if not keys.found_in(record):
        return record
    fields = json.loads(record.model_dump_json(exclude={"environment"}))
    plain = type(record).model_validate_json(json.dumps(cut_and_logged(fields)))
    if not isinstance(record, Seeded | ToolRan):
        return plain
    # A later step gets the environment's keys back, so that it acts as if nothing had been cut.
    before = {} if isinstance(record, Seeded) and record.restarted else episode.environment.state
    delta = diff(before, keys.withheld(patched(before, record.environment)))
    return plain.model_copy(update={"environment": delta})


def cut_and_logged(value: Any) -> Any:
    """Cut the keys out, and log their variables in case a value was meant to be seen."""
    if not (names := ",".join(keys.found_in(value))):
        return value
    if not said_lately(f"keys {names}"):
        log.warning("a key was cut out", variables=names)
    return keys.cut(value)
