"""Every key that a recipe may hold, with its default."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, JsonValue, ValidationInfo, field_validator

from perdure.core.types import Version
from perdure.core.urls import check_environment_url, check_model_url
from perdure.integrations.osworld.options import DESKTOP, DesktopSpec
from perdure.recipe.agent import AgentSpec
from perdure.recipe.duration import Duration
from perdure.recipe.sandboxes import Pools
from perdure.recipe.section import Count, Number, Section, Variable, Whole, Word, Words, listed

EnvironmentUrl = Annotated[str, AfterValidator(check_environment_url)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
POOL_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,39}$"


class EnvironmentSpec(Section):
    type: str
    fields: dict[str, JsonValue] = {}
    url: EnvironmentUrl | None = None
    routes: dict[str, EnvironmentUrl] = {}
    tools: bool = True
    allowed_agents: Annotated[list[str], Field(min_length=1)] | None = None
    recovery: Literal["replay", "restart", "fail"] = "replay"
    max_restarts: Whole = 3
    pass_env: Annotated[list[Variable], listed] = []
    reward_key: Word | None = None

    @property
    def fixed_desktop(self) -> str | None:
        return self.url if self.type == DESKTOP else None


class Sampling(Section):
    temperature: Number | None = None
    top_p: Annotated[Number, Field(le=1)] | None = None
    max_output_tokens: Whole | None = None


class ModelSpec(Section):
    name: str | None = None
    url: Annotated[str, AfterValidator(check_model_url)] | None = None
    pool: Annotated[str, Field(pattern=POOL_NAME)] = "default"
    api: Literal["chat", "responses"] = "chat"
    sampling: Sampling = Sampling()
    """Gives way to a row's own values."""
    override: Sampling = Sampling()
    """Beats a row's own values. The sampling flags land here."""
    extra_body: dict[str, JsonValue] = {}
    stream: bool | None = None
    """By default a call streams over HTTPS, and once a proxy has cut one that did not."""
    key_variable: Variable | None = None
    headers: dict[HeaderName, Word] = {}
    policy_version: Version | None = None
    """Until an unpause gives another."""


class Limits(Section):
    episode: Duration = 21600.0
    agent: Duration | None = None
    seed: Duration = 1800.0
    model: Duration = 3600.0
    tool: Duration = 600.0
    command: Duration = 30.0
    verify: Duration = 1800.0
    cleanup: Duration = 180.0
    machine: Duration = 600.0


class Recipe(Section):
    dataset: str | None = None
    tasks: Words = []
    environment: EnvironmentSpec
    sandboxes: Pools = Pools()
    desktop: DesktopSpec = DesktopSpec()
    agent: AgentSpec = Field(AgentSpec(), validate_default=True)
    model: ModelSpec = ModelSpec()
    limits: Limits = Limits()
    dispatch: Literal["queued", "local"] = "queued"
    repeats: Annotated[Count, Field(le=100_000)] = 1
    limit: Count | None = None
    concurrency: Annotated[Count, Field(le=100_000, validate_default=True)] = 128
    skip_verification: bool = False

    @field_validator("concurrency")
    @classmethod
    def _one_at_a_fixed_desktop(cls, concurrency: int, info: ValidationInfo) -> int:
        return 1 if getattr(info.data.get("environment"), "fixed_desktop", None) else concurrency

    @field_validator("agent")
    @classmethod
    def _allowed(cls, agent: AgentSpec, info: ValidationInfo) -> AgentSpec:
        allowed = getattr(info.data.get("environment"), "allowed_agents", None)
        if allowed and agent.type not in allowed:
            raise ValueError(
                f"{agent.type!r} is not in environment.allowed_agents. Use {' or '.join(allowed)}, "
                "or add it to that list"
            )
        return agent


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each leaf of a nested mapping, under its dotted key."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves
