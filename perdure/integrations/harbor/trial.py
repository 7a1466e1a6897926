"""One episode's hold on its task: the provider, the sandboxes and the worker's variables."""

import hashlib
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from perdure.core import keys
from perdure.core.errors import Fault, Permanent, Unavailable
from perdure.core.text import redact
from perdure.environments.backend import Session
from perdure.integrations.harbor.task import HARBOR, Task
from perdure.recipe.schema import Recipe
from perdure.sandboxes import archives, commands, pools
from perdure.sandboxes.sandbox import Label, Sandbox
from perdure.sandboxes.spec import SandboxSpec


def passed_variables(recipe: Recipe) -> dict[str, str]:
    if missing := [name for name in recipe.environment.pass_env if name not in os.environ]:
        raise Unavailable(
            "wrong_worker", f"environment.pass_env names {missing[0]}, which is not set. Set it."
        )
    return {name: os.environ[name] for name in recipe.environment.pass_env}


def hidden(text: str, variables: dict[str, str]) -> str:
    """Without any key, be it in a variable that the sandbox was given or in another."""
    for name, value in variables.items():
        if keys.is_key(value, surely=keys.marks_a_secret(name)):
            text = text.replace(value, f"[{name}]")
    return redact(text)


def as_logs(members: Iterable[archives.Member], variables: dict[str, str]) -> bytes:
    """Plain files only, since they are unpacked on the user's machine. The first of a name wins."""
    files: dict[str, bytes] = {}
    for info, data in members:
        if info.isreg():
            text = hidden(data.decode(errors="surrogateescape"), variables)
            files.setdefault(hidden(info.name, variables), text.encode(errors="surrogateescape"))
    return archives.pack(files)


class Trial:
    def __init__(self, recipe: Recipe, salt: str, providers: pools.Providers, at: Session) -> None:
        self.recipe, self.session, self._salt = recipe, at, salt
        self.task = Task.model_validate(at.task[HARBOR])
        self.config = self.task.config
        self.variables = passed_variables(recipe)
        try:
            self.wanted = self.task.sandboxes(self.variables.get)
        except ValueError as error:
            raise Permanent(
                "environment_error", f"With this worker's variables, {error}."
            ) from None
        self.provider = providers[pools.pool_for(recipe.sandboxes, self.wanted.gpus)]

    @property
    def sandbox(self) -> Sandbox:
        """The agent's."""
        return Sandbox(self.provider, self.session.state["sandbox"])

    def label(self, purpose: str = "") -> Label:
        return Label.of(self.session.episode, self._salt, purpose)

    def secret(self, purpose: str) -> str:
        """A name that the agent cannot guess, and so cannot claim beforehand."""
        return hashlib.sha256(f"{self._salt} {self.label(purpose)}".encode()).hexdigest()[:24]

    def hidden(self, text: str) -> str:
        return hidden(text, self.variables)

    @contextmanager
    def redacting(self) -> Iterator[None]:
        """A build or a health check may print the worker's variables as it fails."""
        try:
            yield
        except Fault as fault:
            fault.args = (self.hidden(str(fault)),)
            fault.logs = fault.logs and self.logs(archives.members(fault.logs))
            raise

    def logs(self, members: Iterable[archives.Member]) -> bytes:
        return as_logs(members, self.variables)

    async def start(
        self, label: Label, spec: SandboxSpec, workdir: str | None
    ) -> tuple[Sandbox, bool]:
        """The sandbox, and whether it has yet to run a command."""
        id = await self.provider.create(label, spec, self.session.files.get)
        sandbox = Sandbox(self.provider, id)
        folders = "/logs/agent /logs/artifacts /logs/verifier"
        script = f"mkdir -p {folders} {shlex.quote(workdir or '/')}; chmod 777 {folders}"
        unused = await commands.prepare(sandbox, script)
        if spec.unpack and unused:
            files, place = await self.session.files.get(spec.files), shlex.quote(workdir or ".")
            await sandbox.must("upload environment/", f"tar -C {place} -xmf -", files)
        if spec.ready:
            await sandbox.healthy(spec.ready, "the task's health check")
        return sandbox, unused

    async def upload(self, sandbox: Sandbox, part: str, key: str, first: str = ":") -> None:
        """Put a folder of the task's at /PART, unless the command that needs it has begun."""
        files = await self.session.files.get(self.task.parts[part].digest)
        script = f"""if {commands.claimed(key)}; then cat >/dev/null; exit; fi
            {first}; mkdir -p /{part}; tar -C /{part} -xmf -"""
        await sandbox.must(f"upload {part}/", script, files)
