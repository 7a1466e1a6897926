"""Sending one request to a model server, and reading all of its reply."""

import json
from collections.abc import AsyncIterator, Mapping
from functools import cached_property
from typing import NamedTuple, Protocol

import aiohttp
import httpx

from perdure.core.errors import FaultKind, Permanent, Transient
from perdure.core.text import well_formed
from perdure.core.urls import proxy_for
from perdure.models.api import ModelApi
from perdure.models.receiving import error_name, events

MAX_REPLY = 64 * 1024 * 1024
MAX_STREAM = 4 * MAX_REPLY
NETWORK_ERRORS = (aiohttp.ClientError, OSError)


class HttpReply(NamedTuple):
    status: int
    text: str
    """A stream is given as the one JSON body that it adds up to."""
    streamed: bool = False
    retry_after: str | None = None


class Transport(Protocol):
    async def send(
        self, url: str, content: bytes | None, headers: Mapping[str, str], api: ModelApi | None
    ) -> HttpReply:
        """POST the content, or GET if there is none. Raises one of NETWORK_ERRORS."""

    async def aclose(self) -> None: ...


class HttpTransport:
    """This uses aiohttp, since a call costs a third of the CPU that it does through httpx."""

    def __init__(self, url: str) -> None:
        self._proxy = proxy_for(url)

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        trusted = httpx.create_ssl_context()
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=trusted),
            # A load balancer may use a cookie to keep a client on one replica.
            cookie_jar=aiohttp.CookieJar(unsafe=True, quote_cookie=False),
            timeout=aiohttp.ClientTimeout(sock_connect=10),
            proxy=self._proxy,
        )

    async def aclose(self) -> None:
        if "_http" in vars(self):
            await self._http.close()

    async def send(
        self, url: str, content: bytes | None, headers: Mapping[str, str], api: ModelApi | None
    ) -> HttpReply:
        method = "GET" if content is None else "POST"
        async with self._http.request(
            method, url, data=content, headers=headers, allow_redirects=False
        ) as response:
            status, kind = response.status, response.headers.get("content-type", "")
            if api and status < 300 and "text/event-stream" in kind:
                return HttpReply(status, await _assembled(response, api), streamed=True)
            body = b"".join([chunk async for chunk in _up_to(MAX_REPLY, response)])
            text = body.decode("utf-8-sig", "replace")
            return HttpReply(status, text, retry_after=response.headers.get("retry-after"))


async def _assembled(response: aiohttp.ClientResponse, api: ModelApi) -> str:
    try:
        body = await api.assemble(events(_up_to(MAX_STREAM, response)))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{response.url} sent a stream that cannot be read ({error_name(error)})."
        raise Transient(FaultKind.MODEL_BAD_REPLY, cause) from None
    # A character may have been split between two events.
    return well_formed(json.dumps(body, ensure_ascii=False))


async def _up_to(most: int, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.content.iter_any():
        if (size := size + len(chunk)) > most:
            raise Permanent(
                FaultKind.MODEL_BAD_REPLY, f"{response.url} sent over {most >> 20} MiB, the limit."
            )
        yield chunk
