"""Stopping a worker that has been replaced, though it may not know that yet.

A frozen worker can wake with a finished step, write its record first, and go on to the next step
beside its successor. So a successor raises a fence at the episode's position and then reads the
journal, and a worker that goes on writes its record and then looks for a fence. Each writes before
it looks, so at least one sees the other. No clock is involved.
"""

from dataclasses import dataclass, replace

from perdure.journal.episode import EpisodeState
from perdure.journal.journal import Journal, folder_of


@dataclass(frozen=True)
class Fence:
    """The take-overs of the step at one episode's position. Each is an empty object."""

    journal: Journal
    episode: EpisodeState

    async def height(self) -> int:
        height = 0
        while await self.is_above(height):
            height += 1
        return height

    async def is_above(self, height: int) -> bool:
        return await self.journal.store.get(self._key(height)) is not None

    async def add_one(self) -> None:
        await self.journal.store.create(self._key(await self.height()), b"")

    def _key(self, number: int) -> str:
        at = self.episode
        return f"{folder_of(at.id, at.call)}/fences/{at.position:06}.{number}"


async def take_over(journal: Journal, episode: EpisodeState) -> EpisodeState:
    """Give the episode at a position beyond which no other worker will carry it on."""
    while True:
        # The other worker may have written the record before, and have yet to look for a fence.
        for position in range(max(episode.position - 1, 0), episode.position + 1):
            await Fence(journal, replace(episode, position=position)).add_one()
        now = await journal.episode(episode.id, episode.call)
        if now.position == episode.position:
            return now
        episode = now
