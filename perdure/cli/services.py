"""perdure up, and perdure worker: the commands that run until they are stopped."""

import asyncio
import re
import shlex
from contextlib import aclosing

from perdure.cli.terminal import run_until_signal, say, start_logging
from perdure.environments.catalog import Catalog
from perdure.errors import BadInput, PerdureError
from perdure.journal.journal import Journal
from perdure.journal.store import open_store
from perdure.models.server import ModelServer
from perdure.models.url import check_url
from perdure.recipe.schema import POOL_NAME
from perdure.workers import queues
from perdure.workers.connection import Location, connected
from perdure.workers.embedded import Ports
from perdure.workers.episodes import episode_worker
from perdure.workers.model import model_worker


def up(port: int, ui_port: int) -> None:
    async def serve() -> None:
        location = Location.find().model_copy(update={"address": None, "namespace": "default"})
        async with connected(location, Ports(port, ui_port)) as (temporal, ui_url):
            say(
                f"Temporal is up, with its state in {location.home}. Ctrl-C stops it.",
                f"Temporal UI: {ui_url}",
                "For workers and clients:",
                f"  export TEMPORAL_ADDRESS={temporal.service_client.config.target_host}",
                f"  export PERDURE_STORE={shlex.quote(location.store)}",
            )
            await asyncio.Event().wait()

    if port == ui_port:
        raise BadInput("--port and --ui-port are the same. Give each its own.")
    start_logging(verbose=True)
    run_until_signal(serve())


def episodes(imports: list[str], slots: int) -> None:
    async def serve() -> None:
        journal, shared = Journal(open_store(location.store)), queues.shared()
        async with (
            connected(location) as (temporal, _),
            episode_worker(temporal, journal, catalog, shared, slots) as tasks,
        ):
            await _work(tasks, shared.episodes, temporal.service_client.config.target_host, journal)

    location, catalog = Location.find(), Catalog()
    for source in imports:
        catalog.add_module(source)
    start_logging(verbose=True)
    run_until_signal(serve())


def model(url: str, pool: str, slots: int) -> None:
    async def serve() -> None:
        journal, queue = Journal(open_store(location.store)), queues.shared(pool).model
        async with (
            aclosing(ModelServer(url)) as server,
            connected(location) as (temporal, _),
            model_worker(temporal, journal, server, queue, slots) as tasks,
        ):
            await _work(tasks, queue, temporal.service_client.config.target_host, journal)

    if not re.fullmatch(POOL_NAME, pool):
        raise BadInput(f"--pool {pool}: use up to 40 letters, digits, '-' and '_'.")
    try:
        url = check_url(url)
    except ValueError as error:
        raise BadInput(f"--model-url: {error}.") from None
    location = Location.find()
    start_logging(verbose=True)
    run_until_signal(serve())


async def _work(
    tasks: list[asyncio.Task[None]], queue: str, address: str, journal: Journal
) -> None:
    say(f"Serving {queue} at {address}, with the journal at {journal.store.url}.")
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    raise PerdureError(f"The worker stopped: {done.pop().exception()}")
