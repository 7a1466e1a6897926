"""The life of a shared worker: start, serve, drain."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from temporalio.client import Client
from temporalio.service import RPCError

from perdure.core.errors import PerdureError
from perdure.core.log import log
from perdure.journal.journal import Journal
from perdure.journal.store import check_store, open_store
from perdure.workers.connection import connected
from perdure.workers.location import Location
from perdure.workers.monitor import monitored
from perdure.workers.serving import Tasks

MakeWorker: TypeAlias = Callable[[Client, Journal], AbstractAsyncContextManager[Tasks]]
_CHECK_EVERY = timedelta(seconds=5)


@dataclass
class Service:
    location: Location
    queue: str
    metrics: str | None
    say: Callable[[str], None]
    server_up: asyncio.Event | None = None
    _idle_because: str | None = "starting"

    async def run(self, make_worker: MakeWorker, grace: float) -> None:
        """Cancelling this drains the worker."""
        journal = Journal(open_store(self.location.store))
        async with monitored(self.metrics, self._not_ready):
            await check_store(journal.store)
            async with (
                connected(self.location) as (temporal, _),
                make_worker(temporal, journal) as tasks,
            ):
                address = temporal.service_client.config.target_host
                self._idle_because = None
                self.say(
                    f"Serving {self.queue} at {address}, with the journal at {journal.store.url}."
                )
                try:
                    await self._watch(temporal, address, tasks)
                except asyncio.CancelledError:
                    self._idle_because = "draining"
                    self.say(f"Draining for up to {grace:g} s. A second signal stops it at once.")
                    raise

    async def _watch(self, temporal: Client, address: str, tasks: Tasks) -> None:
        """The SDK rides out an outage in silence, so this says when there is one."""
        every = _CHECK_EVERY.total_seconds()
        while not (
            dead := (await asyncio.wait(tasks, timeout=every, return_when="FIRST_COMPLETED"))[0]
        ):
            try:
                await temporal.service_client.check_health(timeout=_CHECK_EVERY)
                trouble = None
            except RPCError:
                trouble = f"Temporal at {address} does not answer"
            if trouble != self._idle_because:
                log.warning(trouble or "Temporal is back")
            self._idle_because = trouble
        raise PerdureError(f"The worker stopped: {dead.pop().exception()}")

    def _not_ready(self) -> str | None:
        down = self.server_up and not self.server_up.is_set()
        return self._idle_because or ("the model server does not answer" if down else None)
