"""The recipe's `agent`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from perdure.core.urls import check_address, check_agent_url, check_gateway_url
from perdure.recipe.section import Count, Program, Section, Variable, Word, as_word

NAMED_PROMPTS = ("builtin", "upstream")
OR_BUILTIN = "or use Perdure's own prompt, whose scores will differ: --set agent.prompt=builtin"
GYM_GATEWAY = "127.0.0.1:11100"
_OWN_KEYS = {
    "command": {"command", "host", "env", "gateway", "gateway_url"},
    "gym": {"url", "grant", "sandbox_provider", "gateway", "gateway_url"},
}


class AgentSpec(Section):
    type: Literal["simple", "mini-swe", "oracle", "computer-use", "command", "gym"] = "simple"
    prompt: str = "builtin"
    max_turns: Count | None = None
    max_invalid_turns: Count | None = 10
    execute_tools: bool = True
    stop_services: bool = False

    reply_format: Literal["sections", "fenced"] = "sections"
    screenshots: Count = 3
    samples: Count = 5
    command: Program = []
    host: bool = False
    env: dict[Variable, Word] = {}
    url: Annotated[str, AfterValidator(check_agent_url)] | None = None
    grant: Literal["direct_http", "mcp"] | None = None
    sandbox_provider: str | None = None
    gateway: Annotated[str, BeforeValidator(as_word), AfterValidator(check_address)] | None = None
    gateway_url: Annotated[str, AfterValidator(check_gateway_url)] | None = None

    @property
    def detached(self) -> bool:
        """Whether it owns its loop, and so is reached through the gateway."""
        return self.type in _OWN_KEYS

    @property
    def in_sandbox(self) -> bool:
        return self.type == "command" and not self.host

    @property
    def address(self) -> str | None:
        """Where its gateway listens, if all episodes share one."""
        return self.gateway or (GYM_GATEWAY if self.type == "gym" else None)

    @model_validator(mode="after")
    def _keys_fit_the_type(self) -> Self:
        for key in sorted(set[str]().union(*_OWN_KEYS.values()) - _OWN_KEYS.get(self.type, set())):
            if getattr(self, key):
                raise ValueError(f"the type {self.type} takes no {key}. Remove it, or set `type`")
        if self.type == "command" and not any(self.command[:1]):
            raise ValueError("the type command needs a `command`, such as [python, agent.py]")
        if self.type == "gym" and not self.url:
            raise ValueError("the type gym needs the `url` of an agent server")
        if self.gateway_url and not self.address:
            raise ValueError("gateway_url has to lead somewhere. Set `gateway` to that HOST:PORT")
        return self
