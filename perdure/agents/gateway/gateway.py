"""The desks that one worker has open, and where each listens.

Each has a port of its own, so that any worker on the machine can take it over at the same address.
Only where a recipe names an address do its episodes share one.
"""

import asyncio
import errno
import random
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from aiohttp import web

from perdure.agents.external import AGENT_LOST
from perdure.agents.gateway import auth, routes
from perdure.agents.gateway.recorded import all_calls
from perdure.agents.gateway.session import GatewaySession, Model
from perdure.core.errors import PerdureError, Transient, Unavailable
from perdure.core.types import EpisodeId
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal, retry_io
from perdure.journal.plan import Plan

NewSocket: TypeAlias = Callable[[], Awaitable[socket.socket]]
_PORTS = range(20000, 32000)
"""Below those that the kernel hands out, so that none is taken while its worker is down."""
_PORT_WAIT = 20
_CHECK_EVERY = 5


@dataclass
class _Open:
    desk: GatewaySession
    listener: web.AppRunner | None
    watcher: asyncio.Task[None]


class Gateway:
    def __init__(self, journal: Journal, model: Model) -> None:
        self.journal, self._model = journal, model
        self._open: dict[EpisodeId, _Open] = {}
        self._shared: dict[str, web.AppRunner] = {}
        self._sharing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._open)

    def desk(self, id: EpisodeId, attempt: int) -> GatewaySession | None:
        found = self._open.get(id)
        return found.desk if found and found.desk.attempt == attempt else None

    def waited(self, id: EpisodeId) -> float:
        return self._open[id].desk.waited() if id in self._open else 0

    async def open(
        self, plan: Plan, episode: Episode, attempt: int, new: NewSocket
    ) -> GatewaySession:
        await self.close(episode.id, abandon_calls=False)
        spec, listener = plan.recipe.agent.options(plan.recipe.agent.plugin().Options), None
        if spec.address:
            await self._share(spec.address)
        else:
            bound = await _bound(await new(), episode.agent.get("port"))
        recorded = await retry_io(lambda: all_calls(self.journal, episode.id))
        desk = GatewaySession(self.journal, self._model, plan, episode, attempt, recorded)
        if spec.address:
            desk.url = spec.gateway_url or f"http://{spec.address}"
        else:
            desk.port = bound.getsockname()[1]
            desk.url = f"http://127.0.0.1:{desk.port}"
            listener = await _listen(bound, partial(self._find, only=episode.id))
        self._open[episode.id] = _Open(desk, listener, asyncio.create_task(self._watch(desk)))
        return desk

    async def close(self, id: EpisodeId, *, abandon_calls: bool, for_good: bool = True) -> None:
        if found := self._open.pop(id, None):
            if found.watcher is not asyncio.current_task():
                found.watcher.cancel()
            # An agent that is to go on must see a broken connection, and not a refusal.
            if found.listener and not for_good:
                await found.listener.cleanup()
            await found.desk.close(abandon_calls=abandon_calls, for_good=for_good)
            if found.listener and for_good:
                await found.listener.cleanup()

    async def aclose(self) -> None:
        """Agents run on, for another worker to take over."""
        await asyncio.gather(*(listener.cleanup() for listener in self._shared.values()))
        await asyncio.gather(
            *(self.close(id, abandon_calls=False, for_good=False) for id in list(self._open))
        )

    async def _find(self, token: str, only: EpisodeId | None = None) -> GatewaySession | None:
        """A request for a desk that has yet to open again waits for it."""
        while held := await retry_io(lambda: auth.holder(self.journal, token)):
            if only not in (None, held[0]):
                break
            if desk := self.desk(*held):
                return desk
            await asyncio.sleep(0.2)
        return None

    async def _watch(self, desk: GatewaySession) -> None:
        """The episode may move on elsewhere, with no step to tell this worker so."""
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            with suppress(OSError, PerdureError):
                episode = await self.journal.episode(desk.id)
                closing_here = episode.due == "close_agent" and episode.attempt == desk.attempt
                if not (closing_here or await auth.holder(self.journal, desk.token)):
                    return await self.close(desk.id, abandon_calls=False)

    async def _share(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if "[" in host else socket.AF_INET
        async with self._sharing:
            if address not in self._shared:
                try:
                    bound = socket.create_server((host.strip("[]"), int(port)), family=family)
                except OSError as error:
                    cause = f"This worker cannot listen at {address}, the agent.gateway: {error}"
                    raise Unavailable("wrong_worker", cause) from None
                self._shared[address] = await _listen(bound, self._find)


async def _bound(fresh: socket.socket, port: int | None) -> socket.socket:
    fresh.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for _ in range(_PORT_WAIT * 4):
        try:
            fresh.bind(("127.0.0.1", port or random.SystemRandom().choice(_PORTS)))
            fresh.listen()
            return fresh
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
            await asyncio.sleep(0.25 if port else 0)
    fresh.close()
    raise Transient(
        AGENT_LOST, f"The gateway cannot listen on {f'port {port}' if port else 'any port'}."
    )


async def _listen(bound: socket.socket, find: routes.Find) -> web.AppRunner:
    listener = web.AppRunner(
        routes.application(find), access_log=None, handler_cancellation=True, shutdown_timeout=0.05
    )
    await listener.setup()
    await web.SockSite(listener, bound, backlog=1024).start()
    return listener
