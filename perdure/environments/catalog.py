"""Finding the class that a recipe names, and the code that a worker agrees to run."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

from cachetools import LRUCache

from perdure.core.errors import BadInput, Unavailable, suggest
from perdure.core.importing import digest_of, import_user_code
from perdure.environments.backend import EnvironmentBackend
from perdure.environments.counter import Counter
from perdure.environments.environment import Environment
from perdure.environments.graders.expected_call import ExpectedCall
from perdure.environments.graders.matching_schema import MatchingSchema
from perdure.environments.graders.multiple_choice import MultipleChoice
from perdure.environments.python_backend import PythonBackend
from perdure.integrations.harbor.backend import HarborBackend
from perdure.integrations.harbor.task import HARBOR
from perdure.integrations.nemo_gym.backend import GymBackend
from perdure.integrations.nemo_gym.routing import GYM
from perdure.integrations.nemo_gym.server import GymServers
from perdure.integrations.osworld.backend import DesktopBackend
from perdure.integrations.osworld.options import DESKTOP
from perdure.journal.plan import Plan
from perdure.recipe.schema import EnvironmentSpec
from perdure.sandboxes.pools import Providers

SHIPPED: dict[str, type[Environment] | None] = {
    "counter": Counter,
    "expected_call": ExpectedCall,
    "matching_schema": MatchingSchema,
    "multiple_choice": MultipleChoice,
    GYM: None,
    HARBOR: None,
    DESKTOP: None,
}


@dataclass(frozen=True)
class Code:
    name: str
    kind: type[Environment] | None
    """None where the code is a server's or a task's."""
    digest: str | None

    @property
    def is_all_fields(self) -> bool:
        """Whether an episode's records hold the whole of its environment's state."""
        return self.kind is not None and self.kind.close is Environment.close


def load(name: str) -> Code:
    """Import what `environment.type` names. Only a client does this, for its own recipe."""
    if name in SHIPPED:
        return Code(name, SHIPPED[name], None)
    source, colon, attribute = name.rpartition(":")
    if not colon:
        raise BadInput(
            f"environment.type: {name!r} is not a shipped type. {suggest(name, SHIPPED)} "
            "For a class of your own, write FILE.py:Class or module:Class."
        )
    module = import_user_code(source)
    kind: Any = getattr(module, attribute, None)
    if not _is_environment(kind):
        raise BadInput(
            f"{source} has no top-level subclass of perdure.Environment named {attribute!r}. "
            + suggest(attribute, _environments_in(module))
        )
    return Code(attribute, kind, digest_of(kind))


class Catalog:
    """What one worker runs: the shipped types, and the classes that its operator gave it."""

    def __init__(self) -> None:
        self.servers = GymServers()
        self.providers = Providers()
        self._classes: dict[tuple[str, str | None], type[Environment] | None] = {}
        self._resources = LRUCache[tuple[str, str | None], EnvironmentBackend](256)

    async def aclose(self) -> None:
        await self.servers.aclose()
        await self.providers.aclose()

    def add(self, code: Code) -> None:
        if self._classes.get((code.name, code.digest), code.kind) is not code.kind:
            self._resources.clear()  # The class was defined again, as in a notebook.
        self._classes[code.name, code.digest] = code.kind

    def add_module(self, source: str) -> None:
        if not (kinds := _environments_in(import_user_code(source))):
            raise BadInput(f"--import {source}: it has no subclass of perdure.Environment.")
        for name, kind in kinds.items():
            self.add(Code(name, kind, digest_of(kind)))

    def has(self, name: str, digest: str | None) -> bool:
        return name in SHIPPED or (name.rpartition(":")[2], digest) in self._classes

    def resources(self, plan: Plan) -> EnvironmentBackend:
        if plan.recipe.environment.type == HARBOR:
            env = plan.prompt.fields["env"] if plan.prompt else {}
            return HarborBackend(plan.recipe, plan.salt, env, self.providers)
        if plan.recipe.environment.type == DESKTOP:
            return DesktopBackend(plan.recipe, plan.salt, self.providers)
        return self.plain(plan.recipe.environment, plan.code)

    def plain(self, spec: EnvironmentSpec, digest: str | None) -> EnvironmentBackend:
        """Those that need nothing of a run but their own section of its recipe."""
        if spec.type == GYM:
            return GymBackend(spec, self.servers)
        key = (spec.model_dump_json(), digest)
        if key not in self._resources:
            self._resources[key] = PythonBackend(self._class(spec.type, digest), spec.fields)
        return self._resources[key]

    def _class(self, name: str, digest: str | None) -> type[Environment]:
        source, _, attribute = name.rpartition(":")
        if kind := SHIPPED.get(name) or self._classes.get((attribute, digest)):
            return kind
        known = any(attribute == other for other, _ in self._classes)
        raise Unavailable(
            "wrong_worker",
            f"This worker {'has other code for' if known else 'did not import'} {attribute}. "
            f"Start one with the run's code: perdure worker episodes --import {source}",
        )


def _is_environment(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Environment) and value is not Environment


def _environments_in(module: ModuleType) -> dict[str, type[Environment]]:
    return {name: value for name, value in vars(module).items() if _is_environment(value)}
