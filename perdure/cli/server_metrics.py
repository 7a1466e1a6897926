"""Adding the resources servers' own metrics to a run's file."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

from perdure.client.runtime import Runtime
from perdure.core.errors import Fault
from perdure.core.log import log
from perdure.core.text import redact
from perdure.core.types import Json, Value
from perdure.integrations.nemo_gym.metrics import ask
from perdure.integrations.nemo_gym.routing import route, urls
from perdure.journal.journal import Journal, retry_io
from perdure.journal.run import Result, RunState
from perdure.results.metrics import metrics_of, with_server
from perdure.results.output_files import ROLLOUTS


class RecordedRequest(Value):
    by_route: dict[str, Json]


async def server_metrics(runtime: Runtime, state: RunState, folder: Path) -> dict[str, Json]:
    """Each route's figures with its server's laid over them, or none if no server gave any."""
    if not (theirs := await _asked(runtime, state, folder)):
        return {}
    return {
        name: with_server(metrics_of(state.plan, results), theirs.get(name, {}))
        for name, results in sorted((await _by_route(runtime.journal, state)).items())
    }


async def _by_route(journal: Journal, state: RunState) -> dict[str, list[Result]]:
    spec, groups = state.plan.recipe.environment, defaultdict(list)
    if not spec.routes:
        return {"": list(state.results.values())}
    for (task, _), result in sorted(state.results.items()):
        row = await retry_io(partial(journal.row, state.plan, task))
        groups[route(spec, row.fields)[0] or ""].append(result)
    return groups


async def _asked(runtime: Runtime, state: RunState, folder: Path) -> dict[str, Json]:
    """They are kept in the journal, so the file can be made again once the servers are gone."""
    recipe, journal = state.plan.recipe, runtime.journal
    if not (state.over and urls(recipe.environment)) or recipe.skip_verification:
        return {}
    place = f"{state.plan.run}/metrics", len(state.arrivals)
    try:
        if not (asked := await journal.read(*place, RecordedRequest)):
            with (folder / ROLLOUTS).open("rb") as rows:
                servers = runtime.workers.catalog.servers
                asked = RecordedRequest(by_route=await ask(servers, recipe, map(json.loads, rows)))
            await journal.create(*place, asked)
    except (Fault, OSError, ValueError) as error:
        cure = "the metrics file lacks the server's own figures. The same command asks again"
        log.warning(cure, cause=redact(str(error)))
        return {}
    return asked.by_route
