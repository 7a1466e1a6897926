"""A benchmark's own metrics, which only its resources server can work out."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from perdure.core.errors import Transient
from perdure.core.types import Json
from perdure.integrations.nemo_gym.routing import route
from perdure.integrations.nemo_gym.server import GymServers
from perdure.recipe.rows import PARAMS
from perdure.recipe.schema import Recipe


async def ask(servers: GymServers, recipe: Recipe, rows: Iterable[Json]) -> dict[str, Json]:
    """Each route's metrics for its rows, with "" for `environment.url`. Raises Fault."""
    groups = defaultdict(list)
    for row in rows:
        groups[route(recipe.environment, row)].append(_light(row))
    found = {}
    for (name, url), group in groups.items():
        try:
            async with asyncio.timeout(recipe.limits.verify):
                answer = await servers[url].send(
                    "aggregate_metrics", {"verify_responses": group}, {}
                )
        except TimeoutError:
            raise Transient("verify_timeout", f"{url} took longer than limits.verify.") from None
        found[name or ""] = answer.body("verifier_error")
    return dict(sorted(found.items()))


def _light(row: Json) -> Json:
    """As Gym's collector sends it."""
    response = row.get("response") or {}
    kept = {k: response[k] for k in ("usage", "incomplete_details") if response.get(k) is not None}
    return {k: v for k, v in row.items() if k not in (PARAMS, "perdure")} | {"response": kept}
