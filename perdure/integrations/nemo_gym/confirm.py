"""Scoring a session on a server that may have restarted unseen.

The calls are replayed in new sessions, each begun after the one before was scored, so that one
restart can spoil only one of them. Any of them may be that one, and tools and judges may be random.
So the session stands once a replay bears it out, and falls only if every replay is against it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from perdure.core.errors import Exhausted, FaultKind, NotSent
from perdure.core.types import Verdict

REPLAYS = 5
_PAUSE = 0.4
"""Seconds between replays that differ from the session, so that a clock shows as random."""


class Replay(NamedTuple):
    difference: tuple[str, str] | None
    """The first step whose output was not the session's, and a digest of what it was instead."""
    verdict: Verdict | None
    """None if the calls could not be played to the end once an output had differed."""


async def confirmed(
    url: str,
    own: Verdict,
    replay: Callable[[], Awaitable[Replay]],
    verify_again: Callable[[], Awaitable[Verdict | None]],
) -> Verdict:
    """Raises Untrusted if the agent was shown outputs that its calls do not produce.

    Chance must never replace a score, or the mean would move towards the usual verdict.
    """
    replays: list[Replay] = []
    while len(replays) < REPLAYS:
        if replays and _steady_difference(replays):
            await asyncio.sleep(_PAUSE)
        replays.append(await replay())
        if not _steady_difference(replays) and _borne_out(own, replays):
            return own
    if step := _steady_difference(replays):
        raise NotSent(
            FaultKind.SESSION_LOST,
            f"The session on {url} lost its state unseen, as in a restart behind a proxy: at "
            f"{step}, {REPLAYS} replays all gave one output, and the agent was shown another.",
        )
    # A session that has lost its state scores the same each time, and a random judge does not.
    for _ in range(REPLAYS):
        if (again := await verify_again()) and _rank(again) != _rank(own):
            return own
    alike = sorted((r.verdict for r in replays if r.verdict and not r.difference), key=_rank)
    if len(alike) <= REPLAYS // 2:
        raise Exhausted(
            FaultKind.SESSION_LOST,
            f"The session on {url} scored less than {REPLAYS} replays of it, whose outputs are "
            "random. That may be chance or a restart behind a proxy. Connect to it directly.",
        )
    usual = alike[len(alike) // 2]
    return replace(usual, info=usual.info | {"scored_by_replay": True})


def _steady_difference(replays: list[Replay]) -> str | None:
    """Replays that differ from one another show a random tool, and not a lost session."""
    first = replays[0].difference
    return first[0] if first and all(r.difference == first for r in replays) else None


def _borne_out(own: Verdict, replays: list[Replay]) -> bool:
    """A replay that met other outputs played blind, so its doing worse says nothing."""
    if any(not r.verdict or (r.difference and _rank(r.verdict) < _rank(own)) for r in replays):
        return True
    ranks = [_rank(r.verdict) for r in replays if r.verdict]
    return min(ranks) <= _rank(own) <= max(ranks)


def _rank(verdict: Verdict) -> tuple[bool, float]:
    return not verdict.mask_sample, verdict.reward
