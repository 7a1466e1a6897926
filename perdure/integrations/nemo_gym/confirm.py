"""Scoring a session on a server that may have restarted unseen.

The calls are replayed in new sessions, each begun after the one before was scored, so that one
restart can spoil only one of them. Any of them may be that one, and tools and judges may be random.
So the session's score stands once a replay agrees with it, and falls only if none does.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import NamedTuple

from perdure.core.errors import Exhausted, FaultKind, NotSent
from perdure.core.types import Verdict

REPLAYS = 5
_PAUSE = 0.4
"""Replays that differ from the session are this many seconds apart, so a clock shows as random."""


class Replay(NamedTuple):
    difference: tuple[str, str] | None
    """This names the first step whose output was not the session's, with that output's digest."""
    verdict: Verdict | None
    """This is None if the calls could not be played to the end once an output had differed."""


async def confirmed(
    url: str,
    own: Verdict,
    replay: Callable[[], Awaitable[Replay]],
    verify_again: Callable[[], Awaitable[Verdict | None]],
) -> Verdict:
    """Give the verdict to keep. Raise NotSent if the agent saw outputs that no replay gives.

    Chance must never replace a score, or the mean would move towards the usual verdict.
    """
    replays: list[Replay] = []
    while len(replays) < REPLAYS:
        if replays and _steady_difference(replays):
            await asyncio.sleep(_PAUSE)
        replays.append(await replay())
        if not _steady_difference(replays) and _supported(own, replays):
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
    """Name the step at which all replays differ in the same way. A random tool would vary."""
    first = replays[0].difference
    return first[0] if first and all(r.difference == first for r in replays) else None


def _supported(own: Verdict, replays: list[Replay]) -> bool:
    """Say whether the replays support the score. One that met other outputs may score less."""
    if any(not r.verdict or (r.difference and _rank(r.verdict) < _rank(own)) for r in replays):
        return True
    ranks = [_rank(r.verdict) for r in replays if r.verdict]
    return min(ranks) <= _rank(own) <= max(ranks)


def _rank(verdict: Verdict) -> tuple[bool, float]:
    return not verdict.mask_sample, verdict.reward
