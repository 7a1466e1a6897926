"""One resources server. A request is sent once, with the cookies of one session."""

import asyncio
import json
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import aiohttp

from perdure.core.errors import Fault, FaultKind, Permanent, Transient, Unavailable, Unreachable
from perdure.core.text import one_line, parse_json
from perdure.core.types import Json
from perdure.integrations.nemo_gym.line import Line, Lines
from perdure.integrations.nemo_gym.profile import Profile
from perdure.integrations.nemo_gym.watch import Held, ServerInstance, Watch, is_uvicorn

MAX_REPLY = 64 * 1024 * 1024
PASSING = (408, 425, 429, 502, 503, 504)
"""These statuses report passing trouble on the way to the handler, not a bad request."""


class HttpReply(NamedTuple):
    url: str
    status: int
    text: str
    cookies: dict[str, str]
    via: tuple[str, ...] = ()
    """These are the Server and Via headers, which name the software that handled the reply."""

    def body(self, kind: str) -> Json:
        """Give the JSON object of a 200 reply, or raise a fault in the server's own words."""
        if self.status != 200:
            raise self.fault(kind)
        with suppress(ValueError):
            if isinstance(found := parse_json(self.text), dict):
                return found
        raise Permanent(kind, f"{self.url} sent no JSON object: {one_line(self.text, 300)}")

    def fault(self, kind: str) -> Fault:
        cause = f"{self.url} answered {self.status}: {_said(self.text)}"
        passing = self.status >= 500 or self.status in PASSING
        return (
            Transient(kind, cause) if passing else Permanent(FaultKind.ENVIRONMENT_REJECTED, cause)
        )


class GymServer:
    def __init__(self, url: str) -> None:
        self.url = url
        self.watch = Watch(url)
        self.lines = Lines(url)
        self._last_met: ServerInstance | None = None

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )

    async def aclose(self) -> None:
        await self.watch.aclose()
        await self.lines.aclose()
        await self._http.close()

    async def connect(self) -> tuple[ServerInstance, Profile]:
        """Give the process that is serving now and its dialect, or raise Unavailable."""
        life = await self.watch.look()
        ended, self._last_met = self._last_met, life
        if ended and ended is not life:
            for held in ended.sessions.values():
                self.release(held)
        async with life.learning:
            life.profile = life.profile or await self._profile(life)
        return life, life.profile

    def release(self, held: Held) -> None:
        """Free a session's connection, after which nothing more may be sent over it."""
        if held.line:
            self.lines.give_back(held.line)
        held.line = held.calls = None

    async def reach(self) -> None:
        """Raise Unreachable, before a run, unless a resources server answers."""
        if self.watch.life and self.watch.life.profile:
            return
        try:
            async with asyncio.timeout(60):
                await self.connect()
        except (Fault, TimeoutError) as error:
            said = str(error) or f"{self.url} does not answer within 60 s."
            raise Unreachable(f"{said} Start the environment's server, or give its URL.") from None

    async def send(
        self,
        route: str,
        body: Any,
        cookies: dict[str, str],
        method: str = "POST",
        line: Line | None = None,
    ) -> HttpReply:
        """Send once. Raise Unavailable if nothing was sent, Transient if it may have been."""
        url = f"{self.url}/{route}"
        data = json.dumps(body).encode() if method == "POST" else b""
        headers = {"Content-Type": "application/json"}
        if cookies:
            headers["Cookie"] = "; ".join(map("=".join, cookies.items()))
        try:
            async with (
                line.use() if line else nullcontext(self._http) as http,
                http.request(
                    method, url, data=data or None, headers=headers, allow_redirects=False
                ) as reply,
            ):
                # A verifier echoes its request.
                text = await _read(reply, MAX_REPLY + len(data))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unavailable(
                FaultKind.ENVIRONMENT_DOWN, f"{self.url} does not answer: {error}"
            ) from None
        except (aiohttp.ClientError, OSError) as error:
            cause = f"{url} dropped the request ({type(error).__name__})."
            raise Transient(FaultKind.ENVIRONMENT_ERROR, cause) from None
        given = (header.partition(";")[0] for header in reply.headers.getall("Set-Cookie", ()))
        newer = dict(pair.strip().split("=", 1) for pair in given if "=" in pair)
        via = (*reply.headers.getall("Server", ()), *reply.headers.getall("Via", ()))
        return HttpReply(url, reply.status, text, cookies | newer, via)

    async def _profile(self, life: ServerInstance) -> Profile:
        described = await self.send("openapi.json", None, {}, "GET")
        mode = await self.send("reverify_mode", None, {}, "GET")
        stateless, routes, profile = mode.text == '"stateless"', {}, None
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            profile = Profile.of(routes := json.loads(described.text)["paths"], stateless)
        # Some servers have a request type that their document cannot describe.
        if described.status == 500 and mode.status == 200:
            profile = Profile(stateless=stateless)
        if not profile:
            found = f"its routes are {', '.join(map(str, routes))}" if routes else described.text
            raise Unavailable(
                FaultKind.ENVIRONMENT_DOWN,
                f"{self.url} is not a NeMo Gym resources server: /openapi.json shows no "
                f"/seed_session and no /reset ({one_line(found, 200)}).",
            )
        life.direct = mode.via == ("uvicorn",) and await is_uvicorn(self.url)
        if not await self.watch.lasted(life):
            raise Unavailable(
                FaultKind.ENVIRONMENT_DOWN,
                f"{self.url} keeps no connection open, so a restart of it could not be noticed.",
            )
        return profile


class GymServers(dict[str, GymServer]):
    """The servers by URL. Each is made when it is first asked for."""

    def __missing__(self, url: str) -> GymServer:
        return self.setdefault(url, GymServer(url))

    @property
    def sessions(self) -> int:
        return sum(len(server.watch.life.sessions) for server in self.values() if server.watch.life)

    async def aclose(self) -> None:
        await asyncio.gather(*(server.aclose() for server in self.values()))


async def _read(reply: aiohttp.ClientResponse, most: int) -> str:
    data = bytearray()
    async for chunk in reply.content.iter_any():
        data += chunk
        if len(data) > most:
            raise Permanent(
                FaultKind.ENVIRONMENT_ERROR, f"{reply.url} sent over 64 MiB, the limit."
            )
    return data.decode(errors="replace")


def _said(text: str) -> str:
    """Give an error's text in short, without the request that a 422 echoes in each complaint."""
    with suppress(ValueError, LookupError, TypeError):
        errors = sorted(json.loads(text)["detail"], key=lambda error: len(error["loc"]))
        text = "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors[:8])
    return one_line(text, 1200)
