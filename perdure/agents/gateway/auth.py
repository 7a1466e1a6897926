"""The token that an agent holds in place of a key. It is good for one attempt of one episode."""

import hmac
from contextlib import suppress

from perdure.core.errors import BadInput
from perdure.core.types import EpisodeId
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal


async def holder(journal: Journal, token: str) -> tuple[EpisodeId, int] | None:
    """None unless the token is right, and its agent's turn is still going on."""
    with suppress(BadInput, ValueError):
        episode, number, _ = token.rsplit(".", 2)
        id, attempt = EpisodeId.parse(episode), int(number)
        right = (await journal.plan(id.run, 0)).token(id, attempt)
        same = token.isascii() and hmac.compare_digest(token, right)
        if same and _at_work(await journal.episode(id), attempt):
            return id, attempt
    return None


def _at_work(episode: Episode, attempt: int) -> bool:
    if episode.position == attempt:
        return True
    rebuilding = episode.due == "seed" and episode.lost and episode.lost.remedy == "replay"
    going_on = episode.due in ("activate", "tool") or bool(rebuilding)
    return episode.attempt == attempt and going_on and not episode.termination
