"""How soon work resumes after SIGKILL, with 64 episodes in flight and the shipped defaults.

Work has resumed when an episode that was in flight makes a new model call.
"""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tests.support.model import Request, ScriptedModel, calls
from tests.support.processes import Shell, until, write_rows
from tests.support.tasks import run_command, tasks

KILLS = 5
EPISODES = 64


@contextmanager
def world() -> Iterator[tuple[Shell, ScriptedModel, dict[str, list[float]]]]:
    seen: dict[str, list[float]] = {}

    async def script(request: Request) -> object:
        seen.setdefault(request.prompt, []).append(time.monotonic())
        await asyncio.sleep(3)
        return calls(("get_counter_value", {}))

    with tempfile.TemporaryDirectory() as at, Shell(at) as shell, ScriptedModel(script) as model:
        write_rows(shell.folder / "tasks.jsonl", tasks(EPISODES))
        (shell.folder / "endless.yaml").write_text("environment: counter")
        yield shell, model, seen


def resumed(seen: dict[str, list[float]], since: float) -> list[float]:
    """Seconds until each episode's next call."""
    until(lambda: len(seen) == EPISODES and all(times[-1] > since for times in seen.values()))
    return [next(t for t in times if t > since) - since for times in seen.values()]


def worker(kind: str) -> Iterator[list[float]]:
    with world() as (shell, model, seen):
        shell.env |= shell.up()[1]
        commands = {"episodes": (), "model": ("--model-url", model.url)}
        workers = {name: shell.start("worker", name, *flags) for name, flags in commands.items()}
        shell.start(*run_command(model, recipe="endless.yaml"))
        for _ in range(KILLS):
            resumed(seen, time.monotonic() + 3)
            workers[kind].kill()
            workers[kind] = shell.start("worker", kind, *commands[kind])
            workers[kind].says("Serving")
            yield resumed(seen, time.monotonic())


def everything() -> Iterator[list[float]]:
    with world() as (shell, model, seen):
        command = run_command(model, recipe="endless.yaml")
        run = shell.start(*command)
        for _ in range(KILLS):
            resumed(seen, time.monotonic() + 3)
            run.kill(family=True)
            retyped, run = time.monotonic(), shell.start(*command)
            yield resumed(seen, retyped)


def main() -> None:
    for name, kills in (
        ("model worker, from its replacement being up", worker("model")),
        ("episode worker, from its replacement being up", worker("episodes")),
        ("everything, from retyping the command", everything()),
    ):
        waits = list(kills)
        parts = {"first": min, "median": statistics.median, "last": max}
        worst = (f"{part} episode {max(map(pick, waits)):.1f} s" for part, pick in parts.items())
        print(f"{name}, worst of {KILLS} kills: {', '.join(worst)}")


if __name__ == "__main__":
    main()
