"""The token that an agent holds in place of a key. It is good for one session of one episode."""

import hmac
from contextlib import suppress

from perdure.core.errors import BadInput
from perdure.core.types import EpisodeId
from perdure.journal.episode import EpisodeState
from perdure.journal.journal import Journal
from perdure.journal.lifecycle import next_step


async def holder(journal: Journal, token: str) -> tuple[EpisodeId, int] | None:
    """Give the token's episode and session, or None if it is wrong or its agent has finished."""
    with suppress(BadInput, ValueError):
        episode, number, _ = token.rsplit(".", 2)
        id, session = EpisodeId.parse(episode), int(number)
        right = (await journal.plan(id.run, 0)).token(id, session)
        same = token.isascii() and hmac.compare_digest(token, right)
        if same and _at_work(await journal.episode(id), session):
            return id, session
    return None


def _at_work(episode: EpisodeState, session: int) -> bool:
    if episode.position == session:
        return True
    rebuilding = (
        next_step(episode) == "seed"
        and episode.environment.lost
        and episode.environment.lost.remedy == "replay"
    )
    going_on = next_step(episode) in ("activate", "tool") or bool(rebuilding)
    return episode.agent.session == session and going_on and not episode.agent.termination
