"""Finding Temporal and the journal, and connecting."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.envconfig import ClientConfig
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import GrpcCompression, RPCError

from perdure.core.errors import BadInput
from perdure.core.home import make_home
from perdure.core.log import log
from perdure.core.types import Value
from perdure.journal.store import open_store
from perdure.workers.embedded import Embedded, Ports
from perdure.workers.namespace import WrongType, prepare

RETENTION = timedelta(days=30)
_PATIENCE = 10
_ABOUT_ACCESS = re.compile(
    "authenticat|authoriz|permission|certificate|tls|InvalidMessage", re.IGNORECASE
)


class Location(Value):
    """Where a run's state is."""

    store: str
    home: Path
    address: str | None = None
    """None for the home's own Temporal server."""
    namespace: str = "default"

    @classmethod
    def find(
        cls, address: str | None = None, home: str | Path | None = None, store: str | None = None
    ) -> Self:
        """Whatever is not given comes from the environment."""
        folder = Path(home or os.environ.get("PERDURE_HOME") or ".perdure").expanduser().resolve()
        store = store or os.environ.get("PERDURE_STORE") or str(folder / "journal")
        settings = _settings()
        address = address or settings.get("target_host")
        namespace = (address and settings.get("namespace")) or "default"
        return cls(store=open_store(store).url, home=folder, address=address, namespace=namespace)

    def today(self) -> Self:
        """A stored location, brought up to date: Temporal or the project may have moved."""
        now = self.find()
        update: dict[str, Any] = {"address": now.address} if self.address and now.address else {}
        if not open_store(self.store).exists():
            update |= {"store": now.store, "home": now.home}
        return self.model_copy(update=update)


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
    settings = _settings() if location.address else on_loopback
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


def _settings() -> dict[str, Any]:
    try:
        return dict(ClientConfig.load_client_connect_config())
    except Exception as error:
        raise BadInput(f"Temporal's client settings cannot be read: {error}") from None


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
