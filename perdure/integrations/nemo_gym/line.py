"""A connection that one session has to itself.

A server with several workers, or a balancer in front of several servers, chooses the process when
a connection is made. So a session that keeps to one connection keeps to one process.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp

_PING_AFTER = 10
"""A ping follows this many seconds of silence. Gym drops an idle connection after 30."""
_STOP_PINGING_AFTER = 2 * 3600
"""Pings end after this many idle seconds, as a session that moved away is never closed here."""


class Line:
    def __init__(self, url: str) -> None:
        self._url = url
        self.unbroken = False
        """This is true while every request since `hold` has used the same connection."""
        self._requests, self._used = 0, time.monotonic()
        self._pinger: asyncio.Task[None] | None = None
        trace = aiohttp.TraceConfig()
        trace.on_connection_create_start.append(self._connecting)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1, keepalive_timeout=25),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            trace_configs=[trace],
        )

    @property
    def busy(self) -> bool:
        return self._requests > 0

    def hold(self) -> None:
        """Keep the present connection open."""
        self.unbroken = True
        self._pinger = asyncio.create_task(self._keep_pinging())

    def let_go(self) -> None:
        self.unbroken = False
        if self._pinger:
            self._pinger.cancel()

    async def aclose(self) -> None:
        self.let_go()
        await self._http.close()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[aiohttp.ClientSession]:
        self._requests += 1
        try:
            yield self._http
        finally:
            self._requests -= 1
            self._used = time.monotonic()

    async def _connecting(self, *_: Any) -> None:
        self.unbroken = False

    async def _keep_pinging(self) -> None:
        wait: float = _PING_AFTER
        with suppress(aiohttp.ClientError, OSError):
            while self.unbroken and time.monotonic() - self._used < _STOP_PINGING_AFTER:
                await asyncio.sleep(wait)
                wait = _PING_AFTER if self.busy else self._used + _PING_AFTER - time.monotonic()
                if wait <= 0:
                    async with self._http.get(f"{self._url}/health", allow_redirects=False) as pong:
                        await pong.read()
                    wait = _PING_AFTER


class Lines:
    """The connections to one server. Sessions reuse them in turn, so that few are ever opened."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._all: list[Line] = []
        self._free: list[Line] = []

    def take(self) -> Line:
        for place in reversed(range(len(self._free))):
            if not self._free[place].busy:
                return self._free.pop(place)
        self._all.append(Line(self._url))
        return self._all[-1]

    def give_back(self, line: Line) -> None:
        line.let_go()
        self._free.append(line)

    async def aclose(self) -> None:
        await asyncio.gather(*(line.aclose() for line in self._all))
