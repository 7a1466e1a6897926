"""The built-in steps of a task's `config` and `postconfig`."""

import asyncio
import shlex
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from perdure.core.types import Json
from perdure.integrations.osworld.bench import Bench, FileName, Url
from perdure.recipe.section import Section
from perdure.recipe.values import Number

Command = Annotated[str | list[str], Field(min_length=1)]
_COMMAND_SECONDS = 120


class Step(Section):
    async def run(self, bench: Bench, key: str) -> None:
        """Run the step. `key` identifies it, and is the same on every attempt."""
        raise NotImplementedError


async def _post(bench: Bench, route: str, must: bool, **request: Any) -> None:
    reply = await bench.guest.send("POST", f"/setup/{route}", 1800, **request)
    if must and reply.status_code != 200:
        raise bench.guest.refusal(reply)


def _before_the_agent(key: str) -> bool:
    """Say whether the step precedes the agent. Later, a missing file may be the agent's doing."""
    return key.startswith("config")


class Execute(Step):
    """A step that runs a command. As in OSWorld, its exit status counts only for `until`."""

    command: Command
    shell: bool = False
    stdout: FileName = ""
    stderr: FileName = ""
    until: Json | None = None

    async def run(self, bench: Bench, key: str) -> None:
        if isinstance(self.command, list):
            command: str | list[str] = [_filled(word, bench) for word in self.command]
        else:
            command = (str if self.shell else shlex.split)(_filled(self.command, bench))
        failures = 0
        for number in count():
            ran = await bench.guest.run_once(
                f"{key}-{number}", command, _COMMAND_SECONDS, self.shell
            )
            if "broken" in ran:
                failures += 1
            if self._satisfied(ran) or failures == 5:
                break
            await asyncio.sleep(0.3)
        for name, text in ((self.stdout, ran["output"]), (self.stderr, ran["error"])):
            if name:
                bench.save(name, text.encode())

    def _satisfied(self, ran: Json) -> bool:
        until = self.until or {}
        said = {"stdout": ran["output"], "stderr": ran["error"]}
        found = any(until[stream] in said[stream] for stream in said.keys() & until.keys())
        return not until or found or until.get("returncode") == ran["returncode"]


def _filled(text: str, bench: Bench) -> str:
    values: Json = {"CLIENT_PASSWORD": bench.desktop.password}
    for side, size in zip(("WIDTH", "HEIGHT"), bench.screen, strict=True):
        values |= {f"SCREEN_{side}": size, f"SCREEN_{side}_HALF": size // 2}
    for name, value in values.items():
        text = text.replace(f"{{{name}}}", str(value))
    return text


class Launch(Step):
    command: Command
    shell: bool = False

    async def run(self, bench: Bench, key: str) -> None:
        command = self.command
        command = command.split() if isinstance(command, str) and not self.shell else command
        if bench.proxy and command[:1] == ["google-chrome"]:
            command = [*command, f"--proxy-server={bench.proxy}"]
        body = {"command": command, "shell": self.shell}
        await _post(bench, "launch", _before_the_agent(key), json=body)


class _File(Section):
    url: Url
    path: str


class Download(Step):
    files: list[_File]

    async def run(self, bench: Bench, key: str) -> None:
        for file in self.files:
            await bench.guest.upload(file.path, await bench.download(file.url))


class Open(Step):
    path: str

    async def run(self, bench: Bench, key: str) -> None:
        await _post(bench, "open_file", _before_the_agent(key), json=vars(self))


class Sleep(Step):
    seconds: Number

    async def run(self, bench: Bench, key: str) -> None:
        await asyncio.sleep(self.seconds)


class _Window(Step):
    window_name: str
    strict: bool = False
    by_class: bool = False


class ActivateWindow(_Window):
    async def run(self, bench: Bench, key: str) -> None:
        await _post(bench, "activate_window", False, json=vars(self))


class CloseWindow(_Window):
    async def run(self, bench: Bench, key: str) -> None:
        await _post(bench, "close_window", False, json=vars(self))


STEPS: dict[str, type[Step]] = {
    "execute": Execute,
    "command": Execute,
    "launch": Launch,
    "download": Download,
    "open": Open,
    "sleep": Sleep,
    "activate_window": ActivateWindow,
    "close_window": CloseWindow,
}
