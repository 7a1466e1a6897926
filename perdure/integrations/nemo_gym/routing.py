"""Which server a row belongs to. A row only ever names a route: the recipe has the URLs."""

from typing import Annotated, Any

from perdure.core.errors import suggest
from perdure.core.plugins import MAY_CHANGE, Options
from perdure.core.text import shorten
from perdure.core.types import Json
from perdure.recipe.schema import Recipe
from perdure.recipe.values import EnvironmentUrl


class GymOptions(Options):
    url: Annotated[EnvironmentUrl | None, MAY_CHANGE] = None
    routes: Annotated[dict[str, EnvironmentUrl], MAY_CHANGE] = {}


def routing_of(recipe: Recipe) -> GymOptions:
    """Give the recipe's resources servers. Any other kind of environment has none."""
    return (
        recipe.environment.options(GymOptions) if recipe.environment.type == "gym" else GymOptions()
    )


def route(spec: GymOptions, row: Json) -> tuple[str | None, str]:
    """Give a row's route name (None for `environment.url`) and URL, or raise ValueError."""
    given = (_inside(row, "agent_ref", "name"), row.get("task_source"))
    names = [n for n in (*given, _inside(row, "_ng_task_id", "taskset")) if isinstance(n, str)]
    if name := next((name for name in names if name in spec.routes), None):
        return name, spec.routes[name]
    if spec.url:
        return None, spec.url
    if not names:
        raise ValueError("it has no agent_ref.name or task_source. Add one, or set environment.url")
    hint = suggest(names[0], spec.routes)
    raise ValueError(
        f"environment.routes has no {shorten(names[0], 100)!r}. {hint} Add it, or set "
        "environment.url for all other rows"
    )


def urls(spec: GymOptions) -> list[str]:
    return list(dict.fromkeys(filter(None, (spec.url, *spec.routes.values()))))


def _inside(row: Json, key: str, inner: str) -> Any:
    return row[key].get(inner) if isinstance(row.get(key), dict) else None
