"""Which tools have worked, across episodes that are each a run of their own, as under `serve`."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress

from perdure.journal.run import FEW, STREAK, Result, never_worked

_PATIENCE = 60
"""A score waits this many seconds for other episodes to show that its tool can work."""


class TrackRecord:
    """Which tools have worked under one environment's code and limits, while the client lives."""

    def __init__(self) -> None:
        self._worked: set[str] = set()
        self._troubled = defaultdict[str, set[int]](set)
        self._playing = 0
        self._episode_ended = asyncio.Condition()

    async def judged(self, task: int, playing: Awaitable[Result]) -> Result:
        """Await the result. Make it a failure if a tool that went wrong seems never to work."""
        self._playing += 1
        try:
            result = await playing
            self._worked.update(result.tools_worked)
            unproven = [] if result.failure else sorted(result.troubles.keys() - self._worked)
            for tool in unproven:
                self._troubled[tool].add(task)
        finally:
            self._playing -= 1
            async with self._episode_ended:
                self._episode_ended.notify_all()
        for tool in unproven:
            if await self._is_broken(tool):
                return never_worked(result, tool)
        return result

    async def _is_broken(self, tool: str) -> bool:
        def settled() -> bool:
            return tool in self._worked or not self._playing or len(self._troubled[tool]) >= STREAK

        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE), self._episode_ended:
                await self._episode_ended.wait_for(settled)
        return tool not in self._worked and len(self._troubled[tool]) >= FEW
