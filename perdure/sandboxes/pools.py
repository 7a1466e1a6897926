"""From a recipe's pools to providers, and what each pool cannot honour."""

import hashlib
import os
import socket
from collections.abc import Callable

from perdure.core.errors import Fault, Permanent, Transient, Unavailable
from perdure.core.types import Json
from perdure.recipe.sandboxes import Pool, Pools
from perdure.sandboxes.containers import Containers
from perdure.sandboxes.sandbox import SandboxProvider
from perdure.sandboxes.spec import SandboxSpec

_ENGINE_SETTINGS = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINERS_STORAGE_CONF")


def this_machine() -> str:
    """The same for every worker that sees the same containers, and after a restart."""
    facts = [socket.gethostname(), os.getuid(), *map(os.environ.get, _ENGINE_SETTINGS)]
    name = os.environ.get("PERDURE_MACHINE") or repr(facts)
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def pool_for(pools: Pools, gpus: int) -> Pool:
    """Raises ValueError."""
    name = "gpu" if gpus else "cpu"
    if pool := pools.gpu if gpus else pools.cpu:
        return pool
    raise ValueError(
        f"it has gpus = {gpus}, and the recipe has no {name} pool. "
        f"Add one, as in --set sandboxes.{name}.provider=containers, or leave the task out"
    )


def check(pool: Pool, spec: SandboxSpec) -> None:
    """Raises ValueError for what the pool cannot honour."""
    provider, types = pool.provider, [kind.lower() for kind in spec.gpu_types]
    if spec.gpus and types and (pool.gpu_type or "").lower() not in types:
        raise ValueError(
            f"gpu_types asks for {' or '.join(spec.gpu_types)}. "
            "Set sandboxes.gpu.gpu_type to the one that the pool has"
        )
    if provider == "containers":
        if spec.network == "allowlist":
            raise ValueError(
                "network_mode is allowlist, which containers cannot enforce. "
                "Use the provider e2b or opensandbox"
            )
    elif spec.composed:
        raise ValueError(f"it has a Compose file, and {provider} runs one image. Use containers")
    elif not isinstance(spec.main.image, str):
        raise ValueError(
            f"it has no docker_image, and {provider} builds none. Add one, or use containers"
        )


async def remove_all(provider: Callable[[], SandboxProvider], owner: str, state: Json) -> None:
    """Every fault here uses up a try, so a provider that is down cannot hold back a score."""
    left = {state.get("sandbox") or "whatever the seed made"}
    try:
        found = {each.id for each in await provider().find(owner)}
        left = set(found)
        for id in sorted(found):
            await provider().remove(id)
            left.remove(id)
    except Fault as fault:
        raise Transient(fault.kind, f"{', '.join(sorted(left))}: {fault}") from None
    if state.get("machine") not in (None, this_machine()) and state["sandbox"] not in found:
        cause = f"{state['sandbox']} is on another machine. There, run: perdure sandboxes"
        raise Permanent("wrong_worker", cause)


class Providers:
    """Those that one process has opened."""

    def __init__(self) -> None:
        self._open: dict[str, SandboxProvider] = {}

    def __getitem__(self, pool: Pool) -> SandboxProvider:
        if (key := pool.model_dump_json()) not in self._open:
            self._open[key] = _open(pool)
        return self._open[key]

    async def aclose(self) -> None:
        while self._open:
            await self._open.popitem()[1].aclose()


def _open(pool: Pool) -> SandboxProvider:
    try:
        match pool.provider:
            case "containers":
                return Containers(pool.engine)
            case "e2b":
                from perdure.sandboxes.e2b import E2B

                return E2B(pool)
            case "opensandbox":
                from perdure.sandboxes.opensandbox import OpenSandbox

                return OpenSandbox(pool)
    except ModuleNotFoundError:
        cure = f"In Perdure's clone, run: pip install '.[{pool.provider}]'"
        raise Unavailable("wrong_worker", f"The {pool.provider} SDK is missing. {cure}") from None
