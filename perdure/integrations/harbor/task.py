"""A task as a run stores it, and the sandboxes that it asks for."""

import shlex
from dataclasses import replace
from typing import Any, NamedTuple

from perdure.core.types import Value
from perdure.integrations.harbor import compose
from perdure.integrations.harbor.config import Config, Environment, Networked
from perdure.integrations.harbor.strict import Lookup, fill_env
from perdure.sandboxes.spec import MAIN, Build, Health, SandboxSpec, Service

HARBOR = "harbor"
"""This names both the environment's type and the field of a row that holds its task."""
_OWN_IMAGE = "the-task-s-own-image"


class Part(Value):
    """One of the folders environment, tests and solution."""

    digest: str
    """The journal stores the folder's archive under this digest."""
    dockerfile: bool = False
    compose_file: str | None = None
    compose: Any = None


class Sandboxes(NamedTuple):
    agent: SandboxSpec
    verifier: SandboxSpec | None
    tests_in_image: bool = False

    @property
    def gpus(self) -> int:
        return max(self.agent.gpus, self.verifier.gpus if self.verifier else 0)


class Task(Value):
    config: Config
    instruction: str
    parts: dict[str, Part]

    def sandboxes(self, lookup: Lookup) -> Sandboxes:
        """Give the sandboxes that the task needs, or raise ValueError if it asks too much."""
        config, verifier = self.config, self.config.verifier
        agent = self._spec(config.environment, "environment", lookup)
        _same_network(agent, config.agent, "agent")
        named = {a.service for a in config.artifacts} | {h.service for h in verifier.collect}
        if unknown := named - agent.services.keys():
            raise ValueError(f"task.toml names the service {unknown.pop()}. Add it to Compose")
        if not verifier.separate:
            _same_network(agent, verifier, "verifier")
            return Sandboxes(agent, None)
        own, tests = verifier.environment, self.parts["tests"]
        image = own.docker_image if own else None
        in_image = bool(image or tests.dockerfile or tests.compose_file)
        changes: dict[str, Any] = {
            "docker_image": image if in_image else config.environment.docker_image
        }
        if own and own.gpus is None:
            changes |= config.environment.model_dump(include={"gpus", "gpu_types"})
        if verifier.network_mode:
            changes |= verifier.model_dump(include={"network_mode", "allowed_hosts"})
        wanted = (own or config.environment).model_copy(update=changes)
        spec = self._spec(wanted, "tests" if in_image else "environment", lookup)
        return Sandboxes(agent, spec, in_image)

    def _spec(self, wanted: Environment, folder: str, lookup: Lookup) -> SandboxSpec:
        part = self.parts.get(folder) or Part(digest="")
        services, closed = {MAIN: Service("")}, frozenset[str]()
        if part.compose_file:
            ours = {
                "CONTEXT_DIR": ".",
                "MAIN_IMAGE_NAME": _OWN_IMAGE,
                "PREBUILT_IMAGE_NAME": _OWN_IMAGE,
                "CPUS": str(wanted.cpus or 0),
                "MEMORY": f"{wanted.memory_mb or 0}M",
            }
            file = f"{folder}/{part.compose_file}"
            services, closed = compose.read(part.compose, file, lambda n: ours.get(n) or lookup(n))
        main = services[MAIN]
        given = main.image if main.image != _OWN_IMAGE else ""
        built = given if isinstance(given, Build) or not part.dockerfile else Build()
        if not (image := wanted.docker_image or built):
            raise ValueError(f"it has no image. Add {folder}/Dockerfile, or a docker_image")
        services[MAIN] = replace(
            main,
            image=image,
            env=main.env | fill_env(wanted.env, lookup),
            cpus=wanted.cpus or main.cpus,
            memory_mb=wanted.memory_mb or main.memory_mb,
        )
        return SandboxSpec(
            {
                n: replace(s, image=image) if s.image == _OWN_IMAGE else s
                for n, s in services.items()
            },
            files=part.digest,
            build_seconds=wanted.build_timeout_sec,
            gpus=wanted.gpus or 0,
            gpu_types=tuple(wanted.gpu_types),
            network=wanted.network_mode or "public",
            allowed_hosts=tuple(wanted.allowed_hosts),
            closed_networks=closed,
            composed=bool(part.compose_file),
            ready=_health(wanted),
            unpack=folder == "environment"
            and bool(part.digest)
            and not (part.dockerfile or part.compose_file),
        )


def _health(wanted: Environment) -> Health | None:
    if not (check := wanted.healthcheck):
        return None
    enter = f"cd {shlex.quote(wanted.workdir)} && " if wanted.workdir else ""
    patience = check.start_period_sec + check.retries * check.interval_sec
    return Health(f"{enter}bash -c {shlex.quote(check.command)}", check.timeout_sec, patience)


def _same_network(spec: SandboxSpec, phase: Networked, name: str) -> None:
    asked = phase.network_mode, tuple(phase.allowed_hosts)
    if phase.network_mode and asked != (spec.network, spec.allowed_hosts):
        raise ValueError(
            f"{name}.network_mode differs from the environment's, and a running sandbox's network "
            "cannot be changed. Make them the same"
        )
