"""A worker's HTTP side: its metrics and health probes."""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from perdure.core.errors import BadInput
from perdure.core.http import bind, listen
from perdure.core.telemetry import REGISTRY


@asynccontextmanager
async def monitored(
    address: str | None, not_ready: Callable[[], str | None] = lambda: None
) -> AsyncIterator[None]:
    """Listen on `[HOST:]PORT`, if given. `not_ready` says why the process is taking no work."""
    if address is None:
        yield
        return

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(REGISTRY), headers=headers)

    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def ready(_: web.Request) -> web.Response:
        reason = not_ready()
        return web.Response(text=reason or "ok", status=503 if reason else 200)

    host, port = _parse(address)
    app = web.Application()
    app.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", alive), web.get("/readyz", ready)]
    )
    try:
        runner = await listen(app, bind(host, port))
    except (OSError, UnicodeError, TypeError) as error:
        raise BadInput(f"--metrics {address}: {error}. Choose another address.") from None
    try:
        yield
    finally:
        await runner.cleanup()


def _parse(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise BadInput(f"--metrics {address}: give a port, such as 9464, or HOST:PORT.")
    return host.strip("[]") or "127.0.0.1", int(port)
