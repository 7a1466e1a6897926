"""From a recipe's pools to providers, and what each pool cannot honour."""

import hashlib
import os
import socket
from collections.abc import Callable
from functools import partial

from perdure.core.connections import Connections
from perdure.core.errors import Fault, FaultKind, Permanent, Transient
from perdure.core.types import Json
from perdure.recipe.schema import Pool, Pools
from perdure.sandboxes.sandbox import SandboxProvider
from perdure.sandboxes.spec import SandboxSpec

_ENGINE_SETTINGS = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINERS_STORAGE_CONF")


def this_machine() -> str:
    """Give a lasting id that is the same for every worker that sees the same containers."""
    facts = [socket.gethostname(), os.getuid(), *map(os.environ.get, _ENGINE_SETTINGS)]
    name = os.environ.get("PERDURE_MACHINE") or repr(facts)
    return hashlib.sha256(name.encode()).hexdigest()[:12]


def pool_for(pools: Pools, gpus: int) -> Pool:
    """Give the pool for a task with this many GPUs, or raise ValueError."""
    name = "gpu" if gpus else "cpu"
    if pool := pools.gpu if gpus else pools.cpu:
        return pool
    raise ValueError(
        f"it has gpus = {gpus}, and the recipe has no {name} pool. "
        f"Add one, as in --set sandboxes.{name}.provider=containers, or leave the task out"
    )


def check(pool: Pool, spec: SandboxSpec) -> None:
    """Raise ValueError for what the pool cannot honour."""
    types = [kind.lower() for kind in spec.gpu_types]
    if spec.gpus and types and (pool.gpu_type or "").lower() not in types:
        raise ValueError(
            f"gpu_types asks for {' or '.join(spec.gpu_types)}. "
            "Set sandboxes.gpu.gpu_type to the one that the pool has"
        )
    pool.plugin().check(spec)


async def remove_all(provider: Callable[[], SandboxProvider], owner: str, state: Json) -> None:
    """Remove an owner's sandboxes. An outage uses up attempts, so it cannot hold back a score."""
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
        raise Permanent(FaultKind.WRONG_WORKER, cause)


def provider_of(pool: Pool, connections: Connections) -> SandboxProvider:
    provider: type[SandboxProvider] = pool.plugin()
    return connections.get(partial(provider, pool), (provider, pool.model_dump_json()))
