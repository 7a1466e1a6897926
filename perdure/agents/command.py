"""An agent that is a program, in the task's sandbox or on the worker's host."""

import json
import shlex
import socket
import tarfile
from contextlib import suppress
from pathlib import PurePosixPath

from perdure.agents.external import AGENT_LOST, NOT_STARTED, Access, Exit, request_for
from perdure.core.errors import Permanent, Transient
from perdure.core.items import text_of
from perdure.core.text import ending_of
from perdure.core.types import Json
from perdure.environments.backend import Session
from perdure.integrations.harbor.trial import Trial, as_logs, hidden, passed_variables
from perdure.journal.episode import Episode
from perdure.journal.plan import Plan
from perdure.recipe.rows import PARAMS, prompt_of
from perdure.recipe.secrets import agent_variables
from perdure.sandboxes import archives, commands, host
from perdure.sandboxes.commands import Command, Wrecked
from perdure.sandboxes.pools import Providers, this_machine
from perdure.sandboxes.sandbox import MIB, Gone

_KILLED = (129, 130, 137, 143)
_NO_LIMIT = 30 * 86400
"""The agent's own deadline is kept by its steps, since it stands still in an outage."""
_MAX_LOGS = 32 * MIB


class CommandAgent:
    def __init__(
        self, plan: Plan, episode: Episode, session: Session, providers: Providers
    ) -> None:
        self._recipe, self._spec = plan.recipe, plan.recipe.agent
        self._episode, self._session = episode, session
        if self._spec.host:
            self._trial, self._user = None, None
            self._box = host.sandbox(plan.secret(episode.id, "folder"))
            self._workdir: str | None = f"{self._box.id}/work"
            self._logs = f"{self._box.id}/logs"
        else:
            self._trial = trial = Trial(plan.recipe, plan.salt, providers, session)
            self._box, self._user = trial.sandbox, trial.config.agent.user
            self._workdir, self._logs = trial.config.environment.workdir, "/logs/agent"
        self._files = f"{self._box.home}/agent"

    async def socket(self) -> socket.socket:
        return await self._trial.provider.socket(self._box.id) if self._trial else socket.socket()

    async def open(self, access: Access) -> Json:
        agent_variables(self._recipe)  # A worker that lacks one leaves the agent to another.
        if not self._trial:
            await host.remove(self._box)
            await host.create(self._box, "work", "logs")
        request = request_for(self._session)
        said = [text_of(item.get("content")) for item in prompt_of({PARAMS: request})]
        prompt = "\n\n".join(filter(None, [request.get("instructions"), *said]))
        files = {"task.json": json.dumps({PARAMS: request}).encode(), "prompt.txt": prompt.encode()}
        folder = shlex.quote(self._files)
        script = f"mkdir -p {folder}; tar -C {folder} -xmf -"
        await self._box.must("write the task's file", script, archives.pack(files))
        return {"hands_on": True} if self._trial else {"machine": this_machine()}

    async def reattach(self) -> None:
        if (await self._box.run(f"[ -e {shlex.quote(self._files)} ]")).status:
            raise Transient(AGENT_LOST, "The agent is on another machine, or its folder is gone.")

    async def play(self, access: Access) -> Exit:
        command, name = self._command(self._variables(access)), self._spec.command[0]
        try:
            await commands.start(self._box, command)
            result = await commands.run_once(self._box, command)
        except Wrecked as why:
            if not self._trial:
                raise Transient(AGENT_LOST, f"Its folder cannot be used: {why}") from None
            return Exit(f"Its sandbox can no longer run commands: {why}", "sandbox_wrecked")
        status, output = result.status, ending_of(self._hidden(result.output), 1000)
        said = (
            f"{name} ended with status {status}.{f' Its output ends: {output}' if output else ''}"
        )
        where = "in the task's image" if self._trial else "on the worker's machine"
        missing = Permanent(
            NOT_STARTED, f"{said} It made no call. See that agent.command runs {where}."
        )
        return Exit(
            said,
            "agent_error" if status else "completed",
            failed=status != 0,
            killed=status in _KILLED,
            fault=missing if status else None,
            state={"exit_status": status},
        )

    async def stop(self, *, services: bool) -> None:
        # The verifier finds out for itself that a sandbox is gone.
        with suppress(Gone):
            if self._trial or host.exists(self._box):
                await commands.fence(self._box)
            if services:
                await commands.stop_services(self._box, self._user)

    async def evidence(self) -> tuple[Json, bytes | None]:
        if not (self._trial or host.exists(self._box)):
            return {}, None
        members = []
        with suppress(Gone, Wrecked, tarfile.TarError):
            # Behind the fence, this only collects.
            result = await commands.run_once(self._box, self._command({}))
            members.append(archives.entry("agent/output.txt", result.output.encode()))
            script = f"tar -C {shlex.quote(self._logs)} -cf - ."
            archive = (await self._box.run(script, user="root", limit=_MAX_LOGS)).output
            members.extend(archives.members(archive, to=PurePosixPath("agent")))
        return {}, as_logs(members, passed_variables(self._recipe)) if members else None

    async def release(self) -> None:
        if self._episode.agent.get("machine") not in (None, this_machine()):
            raise Permanent(
                "wrong_worker", f"the agent's folder {self._box.id} is on another machine"
            )
        await host.remove(self._box)

    def _variables(self, access: Access) -> dict[str, str]:
        ours = {
            "OPENAI_BASE_URL": f"{access.url}/v1",
            "OPENAI_API_KEY": access.token,
            "PERDURE_TOOLS_URL": f"{access.url}/tools",
            "PERDURE_MCP_URL": f"{access.url}/mcp",
            "PERDURE_TASK_FILE": f"{self._files}/task.json",
            "PERDURE_PROMPT_FILE": f"{self._files}/prompt.txt",
            "PERDURE_LOGS_DIR": self._logs,
        }
        return passed_variables(self._recipe) | agent_variables(self._recipe) | ours

    def _command(self, env: dict[str, str]) -> Command:
        text = f"exec -- {shlex.join(self._spec.command)}"
        return Command("program", text, _NO_LIMIT, self._user, self._workdir, env)

    def _hidden(self, text: str) -> str:
        return hidden(text, passed_variables(self._recipe))
