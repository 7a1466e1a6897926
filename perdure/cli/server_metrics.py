"""Adding the resources servers' own metrics to a run's file."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

from perdure.backend import Backend
from perdure.environments.gym.metrics import ask
from perdure.environments.gym.routing import route, urls
from perdure.errors import Fault
from perdure.gym.files import ROLLOUTS
from perdure.gym.metrics import metrics_of, with_server
from perdure.journal.journal import Journal, patiently
from perdure.journal.run import Result, RunState
from perdure.log import log
from perdure.text import redact
from perdure.types import Json, Value


class Asked(Value):
    by_route: dict[str, Json]


async def server_metrics(backend: Backend, state: RunState, folder: Path) -> dict[str, Json]:
    """Each route's figures with its server's laid over them, or none if no server gave any."""
    if not (theirs := await _asked(backend, state, folder)):
        return {}
    return {
        name: with_server(metrics_of(state.plan, results), theirs.get(name, {}))
        for name, results in sorted((await _by_route(backend.journal, state)).items())
    }


async def _by_route(journal: Journal, state: RunState) -> dict[str, list[Result]]:
    spec, groups = state.plan.recipe.environment, defaultdict(list)
    if not spec.routes:
        return {"": list(state.results.values())}
    for (task, _), result in sorted(state.results.items()):
        row = await patiently(partial(journal.row, state.plan, task))
        groups[route(spec, row.fields)[0] or ""].append(result)
    return groups


async def _asked(backend: Backend, state: RunState, folder: Path) -> dict[str, Json]:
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
