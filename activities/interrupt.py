"""Stopping an activity that carries on. Otherwise it hears of a cancellation when it beats."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from temporalio import activity

from perdure.activities.heartbeat import beat_now
from perdure.core.errors import DamagedJournal
from perdure.core.types import EpisodeId
from perdure.journal.fence import take_over
from perdure.journal.journal import Journal
from perdure.workflows.messages import INTERRUPT


@dataclass(frozen=True)
class Interrupter:
    journal: Journal

    @activity.defn(name=INTERRUPT)
    async def interrupt(self, episode: str) -> None:
        """No further step begins, and one that is in flight in this process hears at once."""
        with suppress(OSError, DamagedJournal):
            await take_over(self.journal, await self.journal.episode(EpisodeId.parse(episode)))
        for delay in (0, 0.5, 1.5):
            asyncio.get_running_loop().call_later(delay, beat_now, episode)
