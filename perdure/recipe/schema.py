"""Every key that a recipe may hold, with its default."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue

from perdure.models.url import check_url
from perdure.recipe.duration import Duration
from perdure.types import Value


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag), Field(ge=0, allow_inf_nan=False)]
POOL_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$"


class Section(Value):
    model_config = ConfigDict(extra="forbid")


class EnvironmentSpec(Section):
    type: str
    fields: dict[str, JsonValue] = {}
    recovery: Literal["replay", "fail"] = "replay"


class AgentSpec(Section):
    type: Literal["simple"] = "simple"
    max_turns: Count | None = None
    max_invalid_turns: Count | None = 10
    execute_tools: bool = True


class Sampling(Section):
    temperature: Number | None = None
    top_p: Annotated[Number, Field(le=1)] | None = None
    max_output_tokens: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0)] | None = None


class ModelSpec(Section):
    name: str | None = None
    url: Annotated[str, AfterValidator(check_url)] | None = None
    pool: Annotated[str, Field(pattern=POOL_NAME)] = "default"
    api: Literal["chat", "responses"] = "chat"
    sampling: Sampling = Sampling()
    """Gives way to a row's own values."""
    override: Sampling = Sampling()
    """Beats a row's own values. The sampling flags land here."""
    extra_body: dict[str, JsonValue] = {}


class Limits(Section):
    episode: Duration = 21600.0
    agent: Duration | None = None
    seed: Duration = 1800.0
    model: Duration = 3600.0
    tool: Duration = 600.0
    verify: Duration = 1800.0
    cleanup: Duration = 180.0


class Recipe(Section):
    dataset: str | None = None
    environment: EnvironmentSpec
    agent: AgentSpec = AgentSpec()
    model: ModelSpec = ModelSpec()
    limits: Limits = Limits()
    dispatch: Literal["queued", "local"] = "queued"
    repeats: Annotated[Count, Field(le=100_000)] = 1
    limit: Count | None = None
    concurrency: Annotated[Count, Field(le=100_000)] = 128
    skip_verification: bool = False


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each leaf of a nested mapping, under its dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves
