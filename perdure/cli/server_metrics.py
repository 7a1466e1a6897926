"""Adding the resources servers' own metrics to a run's file."""

import json
from pathlib import Path

from perdure.backend import Backend
from perdure.environments.gym.metrics import ask
from perdure.environments.gym.routing import urls
from perdure.errors import Fault
from perdure.gym.files import ROLLOUTS
from perdure.journal.run import RunState
from perdure.log import log
from perdure.text import redact
from perdure.types import Json, Value


class Asked(Value):
    by_route: dict[str, Json]


async def server_metrics(backend: Backend, state: RunState, folder: Path) -> dict[str, Json]:
    """They are kept in the journal, so the file can be made again once the servers are gone."""
    recipe, journal = state.plan.recipe, backend.journal
    if not (state.over and urls(recipe.environment)) or recipe.skip_verification:
        return {}
    place = f"{state.plan.run}/metrics", len(state.arrivals)
    try:
        if not (asked := await journal.read(*place, Asked)):
            with (folder / ROLLOUTS).open("rb") as rows:
                servers = backend.workers.catalog.servers
                asked = Asked(by_route=await ask(servers, recipe, map(json.loads, rows)))
            await journal.create(*place, asked)
    except (Fault, OSError, ValueError) as error:
        cure = "the metrics file lacks the server's own figures. The same command asks again"
        log.warning(cure, cause=redact(str(error)))
        return {}
    return asked.by_route
