"""A Harbor task as an environment: a sandbox, one tool, and the task's tests."""

import json

from perdure.core.errors import BadInput
from perdure.core.text import parse_json
from perdure.core.traits import EnvironmentTraits
from perdure.core.types import Json, Response, ToolCall, Verdict
from perdure.environments.backend import (
    TIMEOUT,
    EnvironmentBackend,
    SeedResult,
    Session,
    ToolResult,
    mistake,
    unknown_tool,
)
from perdure.integrations.harbor import damage, verifier
from perdure.integrations.harbor.briefing import brief
from perdure.integrations.harbor.strict import fill_env
from perdure.integrations.harbor.task import HARBOR
from perdure.integrations.harbor.trial import HarborOptions, Trial
from perdure.sandboxes import commands
from perdure.sandboxes.commands import Command, Wrecked
from perdure.sandboxes.pools import remove_all, this_machine
from perdure.sandboxes.sandbox import SandboxLabel, Workspace

SOLVE = "run_solution"
"""Only the oracle calls this tool. No model is offered it."""
BASH: Json = {
    "type": "function",
    "name": "bash",
    "description": "Run a command in a new shell, and get its output and exit status.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string", "description": "What to run."}},
        "required": ["command"],
    },
}


class HarborBackend(EnvironmentBackend):
    Options = HarborOptions
    tools = (BASH,)
    traits = EnvironmentTraits(gives_prompt=True, runs_commands=True, lends_sandbox=True)
    dataset_format = "harbor"

    def files_of(self, row: Json) -> list[str]:
        return [part["digest"] for part in row[HARBOR].get("parts", {}).values()]

    def question_of(self, row: Json) -> object:
        return row[HARBOR]["instruction"]

    def workspace(self, session: Session) -> Workspace:
        trial = self._trial(session)
        user, workdir = trial.config.agent.user, trial.config.environment.workdir
        return Workspace(trial.provider, trial.sandbox, user, workdir)

    def wrecked(self, session: Session) -> ToolResult:
        return _wrecked(session.state | {"stopped": True}, "the command has stopped it")

    async def seed(self, session: Session) -> SeedResult:
        with (trial := self._trial(session)).redacting():
            return await self._seed(trial, session)

    async def _seed(self, trial: Trial, session: Session) -> SeedResult:
        config, label = trial.config, trial.label(str(session.position))
        start = label, trial.wanted.agent, config.environment.workdir
        here = trial.provider.local
        found_again = here and session.maybe_repeat and await trial.provider.find(label.owner)
        sandbox, unused = await trial.start(*start)
        if not unused:
            await trial.provider.remove(sandbox.id)
            sandbox, _ = await trial.start(*start)
        more = await brief(sandbox, config.environment, config.agent.user, trial.variables.get)
        uname = await sandbox.must("read its uname", "for of in s n r v m; do uname -$of; done")
        machine = this_machine() if here else None
        state: Json = {"sandbox": sandbox.id, "machine": machine}
        state["sound"] = not await damage.check(sandbox, config.environment.workdir)
        return SeedResult(
            trial.task.instruction.rstrip("\n") + more if more else trial.task.instruction,
            state | {"uname": uname.decode().splitlines()},
            unlabelled=here and not found_again,
            machine=machine,
            agent_limit=config.agent.timeout_sec,
        )

    async def call(self, session: Session, call: ToolCall) -> ToolResult:
        trial, key, limits = self._trial(session), str(session.position), self.recipe.limits
        agent, env, text = trial.config.agent, session.prompt.get("env", {}), _command_in(call)
        if call.name == SOLVE and self.recipe.agent.type == "oracle":
            await trial.upload(trial.sandbox, "solution", f"agent-{key}")
            text, seconds = "/solution/solve.sh; exit", limits.agent or agent.timeout_sec
            env = {"DEBIAN_FRONTEND": "noninteractive"}
            env |= fill_env(trial.config.solution.env, trial.variables.get)
        elif refusal := unknown_tool(session, call, "bash".__eq__):
            return refusal
        elif text is None:
            return mistake(session, 'The arguments should be {"command": TEXT}, with no NUL in it.')
        else:
            seconds = limits.command
        where = agent.user, trial.config.environment.workdir
        try:
            command = Command(key, text, seconds or limits.episode, *where, env)
            result = await commands.run_once(trial.sandbox, command)
        except Wrecked as why:
            return _wrecked(session.state, str(why))
        seen: Json = {"returncode": result.status, "output": trial.hidden(result.output)}
        if result.status is None:
            seen |= {"returncode": -1, "timed_out_after": command.seconds}
        if result.dropped:
            seen |= {"dropped_bytes": result.dropped}
        said = json.dumps(seen, ensure_ascii=False)
        if result.status is None and call.name != SOLVE:
            cause = f"a command outlasted limits.command, {command.seconds:g} s"
            return ToolResult(said, session.state, error=TIMEOUT, cause=cause)
        return ToolResult(said, session.state)

    async def verify(self, session: Session, response: Response) -> Verdict:
        with (trial := self._trial(session)).redacting():
            return await verifier.verify(trial)

    async def close(self, session: Session) -> None:
        owner = SandboxLabel.of(session.episode, session.salt).owner
        await remove_all(lambda: self._trial(session).provider, owner, session.state)

    def _trial(self, session: Session) -> Trial:
        return Trial(self.recipe, self.connections, session)


def require_task_folders(backend: EnvironmentBackend, agent: str) -> None:
    if not isinstance(backend, HarborBackend):
        raise BadInput(
            f"The agent {agent} is for task folders. Use the recipe harbor, or leave it out."
        )


def _wrecked(state: Json, why: str) -> ToolResult:
    said = json.dumps({"error": f"The sandbox can no longer run commands: {why}"})
    return ToolResult(said, state | {"wrecked": True}, ending="sandbox_wrecked")


def _command_in(call: ToolCall) -> str | None:
    try:
        text = parse_json(call.arguments)["command"]
    except (ValueError, LookupError, TypeError):
        return None
    return text if isinstance(text, str) and "\0" not in text else None
