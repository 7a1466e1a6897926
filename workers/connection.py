"""Connecting to Temporal."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import GrpcCompression, RPCError

from perdure.core.errors import BadInput
from perdure.core.home import make_home
from perdure.core.log import log
from perdure.workers.embedded import Embedded, Ports
from perdure.workers.location import Location, temporal_settings
from perdure.workers.namespace import WrongType, prepare

RETENTION = timedelta(days=30)
_PATIENCE = 10
_ABOUT_ACCESS = re.compile(
    "authenticat|authoriz|permission|certificate|tls|InvalidMessage", re.IGNORECASE
)


class Connection(NamedTuple):
    client: Client
    ui_url: str | None


@asynccontextmanager
async def connected(location: Location, wanted: Ports | None = None) -> AsyncIterator[Connection]:
    async with AsyncExitStack() as stack:
        if location.address:
            client = await _when_ready(location, location.address, _PATIENCE)
            if location.store == (location.home / "journal").as_uri():
                # A journal that cannot be written is named when a run is stored.
                with suppress(OSError):
                    make_home(location.home)
            yield Connection(client, None)
        else:
            ports = await stack.enter_async_context(Embedded(location.home).use(wanted))
            yield Connection(await _when_ready(location, ports.address, 60), ports.ui_url)


async def dial(location: Location, address: str) -> Client:
    on_loopback: dict[str, Any] = {"grpc_compression": GrpcCompression.NONE}
    settings = temporal_settings() if location.address else on_loopback
    settings |= {"target_host": address, "namespace": location.namespace, "runtime": _runtime()}
    try:
        async with asyncio.timeout(10):
            return await Client.connect(**settings, data_converter=pydantic_data_converter)
    except (RuntimeError, ValueError, TimeoutError) as error:
        trouble = "does not answer. Start it (`perdure up`), or correct or unset TEMPORAL_ADDRESS"
        if _ABOUT_ACCESS.search(str(error)):
            trouble = "cannot be entered. Check TEMPORAL_API_KEY and the TEMPORAL_TLS settings"
        said = str(error)[:300] or "timed out"
        raise BadInput(f"Temporal at {address} {trouble}. The client says: {said}") from None


@cache
def _runtime() -> Runtime:
    """The SDK's core logs each call that meets a restarting server, though it retries them all."""
    return Runtime(telemetry=TelemetryConfig(logging=None))


async def _when_ready(location: Location, address: str, seconds: float) -> Client:
    """The server may be restarting, and its port opens a moment before it takes calls."""
    deadline, quiet = time.monotonic() + seconds, not location.address
    while True:
        try:
            client = await dial(location, address)
            if await prepare(client) and not location.address:
                update = UpdateNamespaceRequest(namespace=client.namespace)
                update.config.workflow_execution_retention_ttl.FromTimedelta(RETENTION)
                await client.workflow_service.update_namespace(update)
            return client
        except (BadInput, RPCError) as error:
            if isinstance(error, WrongType) or time.monotonic() > deadline:
                raise
            if not quiet:
                log.warning(f"waiting up to {seconds} s for Temporal", address=address)
                quiet = True
            await asyncio.sleep(0.05)
