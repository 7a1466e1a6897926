"""Knowing that a server has not restarted, which nothing in its replies would show.

A connection cannot outlive the process behind it. So one is kept open, and for as long as it
answers, the server is the process that it was when that connection was made. That holds only if
the connection ends at the server and not at a proxy, which `is_uvicorn` finds out.
"""

import asyncio
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from perdure.core.errors import FaultKind, Unavailable
from perdure.core.text import one_line
from perdure.core.types import ToolCall
from perdure.integrations.nemo_gym.line import Line
from perdure.integrations.nemo_gym.profile import Profile

_EVERY = 2
"""Pings are this many seconds apart. An idle connection lasts 30 in Gym, 5 in plain uvicorn."""
_PATIENCE = aiohttp.ClientTimeout(total=300, sock_connect=10)
"""The timeout is long, as a server whose handler blocks its event loop has lost nothing."""
_NOT_HTTP = b"Perdure asks whether a proxy is in between\r\n\r\n"
_UVICORNS_ANSWER = b"Invalid HTTP request received."


@dataclass
class Held:
    """A session that this process seeded."""

    line: Line | None
    """This is None once the session is closed."""
    first_output: str
    calls: int | None = 0
    """This counts the session's requests. It is None while one may or may not have arrived."""
    moves: list[tuple[ToolCall, str]] = field(default_factory=list)
    """This lists each call that reached the session, with a digest of the output."""


@dataclass
class ServerInstance:
    """What is known of one server process. It all ends with that process."""

    profile: Profile | None = None
    learning: asyncio.Lock = field(default_factory=asyncio.Lock)
    direct: bool = False
    """This is true if connections end at the server itself, and not at a proxy."""
    sessions: dict[str, Held] = field(default_factory=dict)


async def is_uvicorn(url: str) -> bool:
    """Say whether uvicorn itself answers. A proxy may copy headers, but relays only HTTP."""
    address = urlsplit(url)
    secure = address.scheme == "https"
    with suppress(OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        async with asyncio.timeout(10):
            port = address.port or (443 if secure else 80)
            reader, writer = await asyncio.open_connection(address.hostname, port, ssl=secure)
            with closing(writer):
                writer.write(_NOT_HTTP)
                await reader.readuntil(_UVICORNS_ANSWER)
                return True
    return False


class Watch:
    def __init__(self, url: str) -> None:
        self._url = url
        self.life: ServerInstance | None = None
        self._trouble = ""
        self._next: asyncio.Future[ServerInstance | None] | None = None
        self._wanted = asyncio.Event()
        self._pinger: asyncio.Task[None] | None = None

    async def look(self) -> ServerInstance:
        """Give the server process that answers a fresh ping, or raise Unavailable."""
        self._next = ping = self._next or asyncio.get_running_loop().create_future()
        self._wanted.set()
        if self._pinger is None or self._pinger.done():
            self._pinger = asyncio.create_task(self._keep_pinging())
        if life := await asyncio.shield(ping):
            return life
        raise Unavailable(FaultKind.ENVIRONMENT_DOWN, f"{self._url} {self._trouble}.")

    async def lasted(self, life: ServerInstance) -> bool:
        with suppress(Unavailable):
            return await self.look() is life
        return False

    async def aclose(self) -> None:
        if self._pinger:
            self._pinger.cancel()
            await asyncio.wait([self._pinger])

    async def _keep_pinging(self) -> None:
        """Send all pings from this task, as cancelling a caller's own would drop the connection."""

        async def connected(*_: Any) -> None:
            self.life = None

        trace = aiohttp.TraceConfig()
        trace.on_connection_create_start.append(connected)
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1, keepalive_timeout=3600),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=_PATIENCE,
            trace_configs=[trace],
        )
        async with http:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_EVERY if self.life else None):
                        await self._wanted.wait()
                self._wanted.clear()
                asked, self._next = self._next, None
                trouble = await self._ping(http)
                self._trouble = trouble or self._trouble
                self.life = None if trouble else self.life or ServerInstance()
                if asked:
                    asked.set_result(self.life)

    async def _ping(self, http: aiohttp.ClientSession) -> str | None:
        try:
            async with http.get(f"{self._url}/health", allow_redirects=False) as reply:
                said = (await reply.content.read(2000)).decode(errors="replace")
                async for _ in reply.content.iter_any():
                    pass
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return f"does not answer ({one_line(f'{type(error).__name__}: {error}', 200)})"
        if reply.status == 200:
            return None
        verdict = "is not ready" if reply.status >= 500 else "is not a NeMo Gym resources server"
        return f"{verdict}: /health answered {reply.status}: {one_line(said, 200)}"
