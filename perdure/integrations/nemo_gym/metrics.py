"""A benchmark's own metrics, which only its resources server can work out."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from perdure.core.errors import Fault, FaultKind, Transient
from perdure.core.log import log
from perdure.core.text import redact
from perdure.core.types import Json, Value
from perdure.integrations.nemo_gym.routing import route, routing_of
from perdure.integrations.nemo_gym.server import GymServers
from perdure.journal.journal import Journal, retry_io
from perdure.journal.run import Result, RunState
from perdure.recipe.rows import PARAMS
from perdure.recipe.schema import Recipe
from perdure.results.metrics import metrics_of, with_server


async def ask(servers: GymServers, recipe: Recipe, rows: Iterable[Json]) -> dict[str, Json]:
    """Ask each route's server for metrics, or raise Fault. The key "" is `environment.url`."""
    groups = defaultdict(list)
    for row in rows:
        groups[route(routing_of(recipe), row)].append(_stripped(row))
    found = {}
    for (name, url), group in groups.items():
        try:
            async with asyncio.timeout(recipe.limits.verify):
                answer = await servers[url].send(
                    "aggregate_metrics", {"verify_responses": group}, {}
                )
        except TimeoutError:
            raise Transient(
                FaultKind.VERIFY_TIMEOUT, f"{url} took longer than limits.verify."
            ) from None
        found[name or ""] = answer.body(FaultKind.VERIFIER_ERROR)
    return dict(sorted(found.items()))


def _stripped(row: Json) -> Json:
    """Strip a row down to what Gym's collector sends for metrics."""
    response = row.get("response") or {}
    kept = {k: response[k] for k in ("usage", "incomplete_details") if response.get(k) is not None}
    return {k: v for k, v in row.items() if k not in (PARAMS, "perdure")} | {"response": kept}


class ServerMetrics(Value):
    by_route: dict[str, Json]


async def server_metrics(
    servers: GymServers, journal: Journal, state: RunState, rollouts: Path
) -> dict[str, Json]:
    """Give each route's figures with its server's laid over them, or {} if no server gave any."""
    if not (theirs := await _asked(servers, journal, state, rollouts)):
        return {}
    return {
        name: with_server(metrics_of(state.plan, results), theirs.get(name, {}))
        for name, results in sorted((await _by_route(journal, state)).items())
    }


async def _by_route(journal: Journal, state: RunState) -> dict[str, list[Result]]:
    spec, groups = routing_of(state.plan.recipe), defaultdict(list)
    if not spec.routes:
        return {"": list(state.results.values())}
    for (task, _), result in sorted(state.results.items()):
        row = await retry_io(partial(journal.row, state.plan, task))
        groups[route(spec, row.fields)[0] or ""].append(result)
    return groups


async def _asked(
    servers: GymServers, journal: Journal, state: RunState, rollouts: Path
) -> dict[str, Json]:
    """Ask the servers for metrics once, and store them in the journal to outlast the servers."""
    recipe = state.plan.recipe
    if not state.over or recipe.skip_verification:
        return {}
    place = f"{state.plan.run}/metrics", len(state.arrivals)
    try:
        if not (asked := await journal.read(*place, ServerMetrics)):
            with rollouts.open("rb") as rows:
                asked = ServerMetrics(by_route=await ask(servers, recipe, map(json.loads, rows)))
            await journal.create(*place, asked)
    except (Fault, OSError, ValueError) as error:
        cure = "the metrics file lacks the server's own figures. The same command asks again"
        log.warning(cure, cause=redact(str(error)))
        return {}
    return asked.by_route
