"""What one episode needs to run its task: the provider, the sandboxes and the variables."""

import hashlib
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated

from perdure.core.connections import Connections
from perdure.core.errors import Fault, FaultKind, Permanent
from perdure.core.plugins import UNTIL_SCORED, Options
from perdure.environments.backend import Session
from perdure.integrations.harbor.task import HARBOR, Task
from perdure.recipe.schema import Recipe
from perdure.recipe.values import Word
from perdure.sandboxes import archives, commands, pools
from perdure.sandboxes.sandbox import Sandbox, SandboxLabel
from perdure.sandboxes.spec import SandboxSpec
from perdure.sandboxes.variables import as_logs, hidden, passed_variables


class HarborOptions(Options):
    reward_key: Annotated[Word | None, UNTIL_SCORED] = None


class Trial:
    def __init__(self, recipe: Recipe, connections: Connections, at: Session) -> None:
        self.recipe, self.session, self._salt = recipe, at, at.salt
        self.task = Task.model_validate(at.task[HARBOR])
        self.config, self.options = self.task.config, recipe.environment.options(HarborOptions)
        self.variables = passed_variables(recipe)
        try:
            self.wanted = self.task.sandboxes(self.variables.get)
        except ValueError as error:
            raise Permanent(
                FaultKind.ENVIRONMENT_ERROR, f"With this worker's variables, {error}."
            ) from None
        pool = pools.pool_for(recipe.sandboxes, self.wanted.gpus)
        self.provider = pools.provider_of(pool, connections)

    @property
    def sandbox(self) -> Sandbox:
        """Give the agent's sandbox."""
        return Sandbox(self.provider, self.session.state["sandbox"])

    def label(self, purpose: str = "") -> SandboxLabel:
        return SandboxLabel.of(self.session.episode, self._salt, purpose)

    def secret(self, purpose: str) -> str:
        """Give a name that the agent cannot guess, and so cannot claim beforehand."""
        return hashlib.sha256(f"{self._salt} {self.label(purpose)}".encode()).hexdigest()[:24]

    def hidden(self, text: str) -> str:
        return hidden(text, self.variables)

    @contextmanager
    def redacting(self) -> Iterator[None]:
        """Hide the worker's variables in a fault, as a failed build or check may print them."""
        try:
            yield
        except Fault as fault:
            fault.args = (self.hidden(str(fault)),)
            fault.logs = fault.logs and self.logs(archives.members(fault.logs))
            raise

    def logs(self, members: Iterable[archives.Member]) -> bytes:
        return as_logs(members, self.variables)

    async def start(
        self, label: SandboxLabel, spec: SandboxSpec, workdir: str | None
    ) -> tuple[Sandbox, bool]:
        """Start a sandbox. Give it, and True if it has not yet run a command."""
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
