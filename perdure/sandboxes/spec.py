"""What a sandbox is to be, in terms that no provider owns."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

MAIN = "main"
"""The service in which the agent works. Any others are its sidecars."""
Condition: TypeAlias = Literal[
    "service_started", "service_healthy", "service_completed_successfully"
]
Network: TypeAlias = Literal["public", "no-network", "allowlist"]


@dataclass(frozen=True)
class Build:
    """Paths are inside the spec's files."""

    context: str = "."
    dockerfile: str = "Dockerfile"
    arguments: dict[str, str] = field(default_factory=dict)
    target: str | None = None


@dataclass(frozen=True)
class Health:
    script: str
    """An empty one turns the image's own check off."""
    timeout: float
    patience: float
    """For how long it may go on failing."""


@dataclass(frozen=True)
class Service:
    image: str | Build
    command: tuple[str, ...] = ()
    entrypoint: tuple[str, ...] | None = None
    env: dict[str, str] = field(default_factory=dict)
    cpus: float | None = None
    memory_mb: int | None = None
    health: Health | None = None
    after: dict[str, Condition] = field(default_factory=dict)
    networks: dict[str, tuple[str, ...]] = field(default_factory=lambda: {"default": ()})
    """Each network that it joins, with its other names there."""
    volumes: tuple[str, ...] = ()
    """As NAME:PATH[:ro]. The services of one sandbox share them."""
    copies: tuple[tuple[str, str], ...] = ()
    """Paths in the spec's files, each with where the service gets its own copy."""
    flags: tuple[str, ...] = ()
    """Options that Docker and podman spell alike."""


@dataclass(frozen=True)
class SandboxSpec:
    services: dict[str, Service]
    """In the order in which they start."""
    files: str = ""
    """The digest of the archive that builds and copies read."""
    build_seconds: float = 600
    gpus: int = 0
    gpu_types: tuple[str, ...] = ()
    network: Network = "public"
    allowed_hosts: tuple[str, ...] = ()
    closed_networks: frozenset[str] = frozenset()
    composed: bool = False
    ready: Health | None = None
    """A check to pass in the main service, once all have started."""

    unpack: bool = False
    """Whether the files belong in the working directory, as no build will put them anywhere."""

    @property
    def one_shots(self) -> set[str]:
        after = (pair for service in self.services.values() for pair in service.after.items())
        return {name for name, until in after if until == "service_completed_successfully"}

    @property
    def main(self) -> Service:
        return self.services[MAIN]
