"""Matching requests to episodes. A repeated request joins its episode until the reply is sent."""

from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from perdure.client.runtime import new_id
from perdure.core.types import Value
from perdure.journal.journal import Journal, retry_io


class Ticket(Value):
    """An entry in a request's log. The entries alternate: a run is begun, then delivered."""

    run: str
    delivered_by: str | None = None
    """This id tells apart two requests that deliver at once."""


class Claim(NamedTuple):
    folder: str
    position: int
    run: str


class Tickets:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._delivered_up_to = LRUCache[str, int](200_000)

    async def claim(self, key: str) -> Claim:
        return await retry_io(partial(self._claim, f".served/{key}"))

    async def deliver(self, claim: Claim) -> bool:
        """Record the delivery, and say whether this caller is the one to send the reply.

        The record precedes the reply, so a kill in between wastes a sample but never repeats one.
        """
        ticket, place = (
            Ticket(run=claim.run, delivered_by=new_id()),
            (claim.folder, claim.position + 1),
        )
        won = await retry_io(partial(self._journal.create, *place, ticket))
        self._delivered_up_to[claim.folder] = claim.position + 2
        return won or ticket == await retry_io(partial(self._journal.read, *place, Ticket))

    async def _claim(self, folder: str) -> Claim:
        position = self._delivered_up_to.get(folder, 0)
        while await self._journal.read(folder, position + 1, Ticket):
            position += 2
        while not (begun := await self._journal.read(folder, position, Ticket)):
            await self._journal.create(folder, position, Ticket(run=new_id()))
        return Claim(folder, position, begun.run)
