"""The recipe's `sandboxes`: where each kind of task gets its sandbox."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, model_validator

from perdure.core.urls import check_provider_url
from perdure.recipe.duration import Duration
from perdure.recipe.section import Section, Variable

Url = Annotated[str, AfterValidator(check_provider_url)]
_HOSTED = {"url", "key_variable", "images"}
_OWN_KEYS = {
    "containers": {"engine"},
    "e2b": _HOSTED | {"sandbox_url", "domain"},
    "opensandbox": _HOSTED,
}


class Pool(Section):
    provider: Literal["containers", "e2b", "opensandbox"] = "containers"
    engine: Literal["podman", "docker"] | None = None
    url: Url | None = None
    sandbox_url: Url | None = None
    domain: str | None = None
    key_variable: Variable | None = None
    images: dict[str, str] = {}
    expiry: Duration = 3600.0
    gpu_type: str | None = None

    @model_validator(mode="after")
    def _keys_fit_the_provider(self) -> Self:
        for key in sorted(set[str]().union(*_OWN_KEYS.values()) - _OWN_KEYS[self.provider]):
            if getattr(self, key):
                raise ValueError(
                    f"the provider {self.provider} takes no {key}. Remove it, or set `provider`"
                )
        if self.provider == "opensandbox" and not self.url:
            raise ValueError("the provider opensandbox needs the `url` of its server")
        return self


class Pools(Section):
    cpu: Pool | None = Pool()
    gpu: Pool | None = None

    @property
    def given(self) -> list[Pool]:
        return [pool for pool in (self.cpu, self.gpu) if pool]
