"""An OSWorld task as an environment: a desktop, one tool, and the task's evaluator."""

import asyncio
import json
import shlex
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from perdure.core.connections import Connections
from perdure.core.errors import BadInput, Exhausted, FaultKind, Transient, Unavailable
from perdure.core.text import ending_of
from perdure.core.traits import EnvironmentTraits
from perdure.core.types import Json, Response, ToolCall, Verdict
from perdure.environments.backend import (
    TIMEOUT,
    TOOL_ERROR,
    EnvironmentBackend,
    SeedResult,
    Session,
    ToolResult,
    mistake,
)
from perdure.integrations.osworld import scoring
from perdure.integrations.osworld.bench import Bench
from perdure.integrations.osworld.guest import ERROR, Guest, trouble
from perdure.integrations.osworld.options import DESKTOP, DesktopOptions, DesktopSpec, desktop_of
from perdure.integrations.osworld.osworld import OSWorld
from perdure.integrations.osworld.places import AtUrl, InSandbox, Place, sandbox_for
from perdure.integrations.osworld.summary import success_rates
from perdure.integrations.osworld.task import Task, fields_of, task_of
from perdure.journal import images
from perdure.journal.run import Result
from perdure.recipe.schema import Recipe
from perdure.sandboxes import commands, pools
from perdure.sandboxes.commands import Command
from perdure.sandboxes.sandbox import Sandbox, SandboxLabel, SandboxProvider

WAIT, DONE, FAIL = SIGNALS = "WAIT", "DONE", "FAIL"
BUILD = "desktop_build"
"""This field of a row holds the digest of the folder that its desktop is built from."""
COMPUTER: Json = {
    "type": "function",
    "name": "computer",
    "description": "Run pyautogui code, or WAIT, DONE or FAIL, and get a screenshot.",
    "parameters": {"type": "object", "properties": {"action": {"type": "string"}}},
}
MAX_ACTION = 64 * 1024
"""An action may have this many bytes, since it travels as one argument of a program."""

NEED_EACH_OTHER = (
    "The environment desktop and the agent computer-use need each other. "
    "Set both, or start from the recipe osworld."
)
_ENDINGS = {DONE: "completed", FAIL: "gave_up"}
_BOOT = 600
# On X11, pyautogui types ">" for "<". The action follows on the same line, as it does in OSWorld.
_PRELUDE = (
    "import pyautogui; import time; pyautogui.FAILSAFE = False; "
    "(lambda keys: keys.update({'<': keys[',']}))(pyautogui.platformModule.keyboardMapping); "
)


class DesktopBackend(EnvironmentBackend):
    Options = DesktopOptions
    options: DesktopOptions
    tools = (COMPUTER,)
    dataset_format = "osworld"
    sections = {DESKTOP: DesktopSpec}

    def __init__(self, recipe: Recipe, connections: Connections) -> None:
        super().__init__(recipe, connections)
        self._spec, self._url = desktop_of(recipe), self.options.url
        self.traits = EnvironmentTraits(
            fixed="fixed desktop" if self._url else None,
            gives_prompt=True,
            runs_commands=True,
            stores_images=True,
            summarizes=True,
        )

    def check(self) -> None:
        if self.recipe.agent.type != "computer-use":
            raise BadInput(NEED_EACH_OTHER)

    async def reach(self) -> None:
        if self._url:
            await AtUrl(self._url).reach()

    def files_of(self, row: Json) -> list[str]:
        return [row[BUILD]] if BUILD in row else []

    def question_of(self, row: Json) -> object:
        return [fields_of(row).get(key) for key in ("id", "instruction")]

    @classmethod
    def summarize(cls, results: Sequence[Result]) -> Json:
        return success_rates(results)

    async def seed(self, session: Session) -> SeedResult:
        label = SandboxLabel.of(session.episode, session.salt, str(session.position))
        state: Json = {"lease": f"{label.owner} {session.position}"}
        stray = False
        if not self._url:
            here = self._provider.local
            stray = here and not (session.maybe_repeat and await self._provider.find(label.owner))
            machine = pools.this_machine() if here else None
            state |= {"sandbox": await self._start(label, session), "machine": machine}
        async with self._guest(state) as guest:
            await self._until_ready(guest, 0, _BOOT)
            state |= await self._take(guest, session) | {"screen": await guest.screen_size()}
            if (ran := await guest.execute(["python", "-c", _PRELUDE])) is None or ran.get(
                "returncode"
            ):
                raise trouble(
                    f"pyautogui does not work in {guest.name}: {ending_of(str(ran), 500)}"
                )
            async with self._bench(guest, state, session) as tools:
                await scoring.run_steps(*tools, "config", task_of(session.row).config)
            await asyncio.sleep(self._spec.pause)
            await self._check_browser_port(state, task_of(session.row))
            screen = await self._until_ready(guest, self._spec.ready_bytes, _BOOT / 3)
        content = [await images.keep(session.files, screen)]
        return SeedResult(content, state, unlabelled=stray, machine=state.get("machine"))

    async def call(self, session: Session, call: ToolCall) -> ToolResult:
        action, notes = json.loads(call.arguments)["action"], list[Json]()
        error = None
        if len(json.dumps(action)) > MAX_ACTION:
            return mistake(session, "The action is over 64 KiB, the limit.")
        async with self._guest(session.state) as guest:
            if action in SIGNALS:
                await guest.ask("marks")
            else:
                # The key is the call's id, since the position changes after `perdure retry`.
                command = f"action-{call.call_id}", ["python", "-c", _PRELUDE + action]
                ran = await guest.run_once(*command, self.recipe.limits.command)
                if ran["returncode"]:
                    error = TIMEOUT if ran["returncode"] == -1 and "broken" in ran else TOOL_ERROR
                    notes = [{"type": "input_text", "text": ending_of(ran["error"], 1000)}]
            await asyncio.sleep(self._spec.pause * (2 if action == WAIT else 1))
            screen = await images.keep(session.files, await guest.screenshot())
        state = session.state | {"gave_up": True} if action == FAIL else session.state
        return ToolResult([*notes, screen], state, error=error, ending=_ENDINGS.get(action))

    async def verify(self, session: Session, response: Response) -> Verdict:
        task, state = task_of(session.row), session.state
        gave_up = state.get("gave_up", False)
        if gave_up or task.evaluator.infeasible:
            reward = float(gave_up and task.evaluator.infeasible)
        else:
            async with self._guest(state) as guest, self._bench(guest, state, session) as tools:
                await guest.ask("settle", mark="fence")
                reward = await scoring.score(*tools, task)
                await guest.ask("marks")
        without_proxy = task.proxy and not self._spec.proxy
        info = {"success": int(reward >= 1), "without_proxy": int(without_proxy)}
        return Verdict(reward, info=info | {"desktop_reused": int(state["reused"])})

    async def close(self, session: Session) -> None:
        owner = SandboxLabel.of(session.episode, session.salt).owner
        if not self._url:
            return await pools.remove_all(lambda: self._provider, owner, session.state)
        try:
            async with self._guest({"lease": owner}) as guest:
                await guest.ask("settle", mark="released")
        except Transient as fault:
            if fault.kind != FaultKind.SESSION_LOST:
                raise

    @property
    def _provider(self) -> SandboxProvider:
        return pools.provider_of(pools.pool_for(self.recipe.sandboxes, 0), self.connections)

    def _place(self, state: Json) -> Place:
        if self._url:
            return AtUrl(self._url)
        return InSandbox(self._provider, state["sandbox"], self._spec.guest)

    @asynccontextmanager
    async def _guest(self, state: Json) -> AsyncIterator[Guest]:
        async with (place := self._place(state)).http() as http:
            yield Guest(http, place.name, state["lease"])

    @asynccontextmanager
    async def _bench(
        self, guest: Guest, state: Json, session: Session
    ) -> AsyncIterator[tuple[Bench, OSWorld]]:
        proxy = self._spec.proxy if task_of(session.row).proxy else None
        with tempfile.TemporaryDirectory(prefix="perdure-") as folder:
            bench = Bench(guest, self._spec, state["screen"], proxy, Path(folder), session.files)
            async with aclosing(OSWorld(bench, self._place(state))) as osworld:
                yield bench, osworld

    async def _start(self, label: SandboxLabel, session: Session) -> str:
        spec = sandbox_for(self._spec, session.row.get(BUILD, ""))
        box = Sandbox(self._provider, await self._provider.create(label, spec, session.files.get))
        if self._spec.start:
            await commands.prepare(box)
            text, forever = shlex.join(self._spec.start), 30 * 86400
            await commands.start(box, Command("desktop", text, forever, fenced=False))
        return box.id

    async def _take(self, guest: Guest, session: Session) -> Json:
        again = bool(self._url and session.tools)
        answer = await guest.ask("take", episode=str(session.episode), unused=again)
        if "busy" in answer:
            raise Unavailable(
                FaultKind.ENVIRONMENT_DOWN,
                f"The desktop {guest.name} is in use by {answer['busy']}. If that run will never "
                "end, cancel it, or reset the desktop.",
            )
        if "refused" in answer:
            cure = "Reset it, and then use `perdure retry`."
            raise Exhausted(
                "desktop_used", f"It would begin again on a used desktop, {guest.name}. {cure}"
            )
        return answer

    async def _check_browser_port(self, state: Json, task: Task) -> None:
        """Check the port at the seed, as OSWorld later takes a closed port for a wrong answer."""
        opens_it = any("tcp-listen:9222" in str(step.parameters) for step in task.config)
        in_reach = self._url or self._provider.local
        if opens_it and in_reach and not all(check.built_in for check in task.evaluator.checks()):
            try:
                (await self._place(state).connect(self._spec.browser_port))[1].close()
            except OSError as error:
                raise trouble(
                    f"The browser's port, {self._spec.browser_port}, is out of reach: {error}. "
                    "Publish the guest's port 9222, and give it as desktop.browser_port."
                ) from None

    async def _until_ready(self, guest: Guest, size: int, seconds: float) -> bytes:
        """Wait for a screenshot of `size` bytes. A starting desktop sends none, or a blank."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                if len(screen := await guest.screenshot()) >= size:
                    return screen
                raise trouble(f"The screen of {guest.name} stays blank, by desktop.ready_bytes.")
            except Transient as fault:
                if fault.kind != ERROR or time.monotonic() > deadline or (self._url and not size):
                    raise
            await asyncio.sleep(0.5)
