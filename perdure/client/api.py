"""The Python client."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

from perdure.client.branching.fork import fork_draft, origin_of
from perdure.client.episode import play
from perdure.client.pause import drain
from perdure.client.runtime import Runtime, new_id
from perdure.client.validate import drafted
from perdure.core.errors import BadInput, PerdureError
from perdure.core.text import shorten
from perdure.core.types import Image, Json, Outcome, Version
from perdure.journal import images
from perdure.journal.run import Command, Result, RunState
from perdure.recipe.dataset import TaskSource
from perdure.recipe.resolve import RecipeSource, Setting, resolve
from perdure.results.metrics import summary
from perdure.workers.location import Location


@asynccontextmanager
async def connect(
    address: str | None = None,
    *,
    model_url: str | None = None,
    home: str | Path | None = None,
    store: str | None = None,
) -> AsyncIterator["Client"]:
    """Connect to the Temporal server at `address` (default: TEMPORAL_ADDRESS), or else run one.

    Without an address the client is self-contained, and its own workers call `model_url`.
    `home` and `store` default to PERDURE_HOME and PERDURE_STORE.
    """
    async with aclosing(Runtime(Location.find(address, home, store), model_url)) as runtime:
        yield Client(runtime)


class Client:
    """The client that `perdure.connect()` gives.

    A recipe is a file's path, a shipped recipe's name, or a mapping with the same keys. A call
    with an `id` that was used before joins that work, and is refused if its input differs.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._id = new_id()

    async def episode(
        self, recipe: RecipeSource, task: Mapping[str, Any], *, id: str | None = None
    ) -> Outcome:
        """Run one episode to its end. Cancelling the call does not cancel the episode."""
        checked = resolve(recipe, [Setting("repeats", 1, "episode()")]).check()
        return await play(self._runtime, checked, task, new_id() if id is None else id, self._id)

    async def run(
        self, recipe: RecipeSource, tasks: TaskSource | None = None, *, id: str | None = None
    ) -> "Run":
        """Start a run on `tasks`: rows, a file's path, or by default the recipe's dataset."""
        run = Run(self._runtime, new_id() if id is None else id)
        with drafted(resolve(recipe).check(), tasks) as draft:
            await self._runtime.start(run.id, draft)
        return run

    async def fork(
        self,
        episode_id: str,
        turn: int,
        *,
        repeats: int = 1,
        hint: str | None = None,
        model: Mapping[str, Any] | None = None,
        id: str | None = None,
    ) -> "Run":
        """Start a run that keeps the episode's first `turn` turns, and samples on from there.

        `hint` is a message from the user after them. `model` has keys of the recipe's `model`.
        """
        run = Run(self._runtime, new_id() if id is None else id)
        runtime, given = self._runtime, dict(model or {})
        # As with the flags, the sampling given here overrides the parent's own.
        given |= {"override": given.pop("sampling")} if "sampling" in given else {}
        given |= (
            {"url": url}
            if (url := runtime.workers.model_url) and not runtime.location.address
            else {}
        )
        settings = [Setting("repeats", repeats, "fork()"), Setting("model", given, "fork()")]
        async with fork_draft(
            runtime.journal, run.id, origin_of(episode_id, turn, hint), settings
        ) as draft:
            await self._runtime.start(run.id, draft)
        return run

    async def attach(self, id: str) -> "Run":
        """Give the run with this id, whoever started it."""
        await self._runtime.journal.find(id)
        return Run(self._runtime, id)


class Run:
    """A handle on a run. Iterating gives every outcome, past and to come, in the order they end."""

    def __init__(self, runtime: Runtime, id: str) -> None:
        self._runtime = runtime
        self.id = id

    async def __aiter__(self) -> AsyncIterator[Outcome]:
        state = await self._runtime.journal.run(self.id)
        async for result in self._results(state):
            yield await self._runtime.outcome(state.plan, result)

    async def groups(self) -> AsyncIterator[list[Outcome]]:
        """Yield each task's repeats, in their order, as soon as the last of them has ended."""
        state = await self._runtime.journal.run(self.id)
        tasks = defaultdict[int, dict[int, Result]](dict)
        async for result in self._results(state):
            group = tasks[result.slot[0]]
            group[result.slot[1]] = result
            if len(group) == state.plan.recipe.repeats and all(map(state.stands, group.values())):
                yield [await self._runtime.outcome(state.plan, group[n]) for n in sorted(group)]

    async def summary(self) -> Json:
        """Give the counts, both mean rewards with their intervals, pass@k and tokens so far."""
        return summary(await self._runtime.journal.run(self.id))

    async def image(self, image_url: str) -> Image:
        """Load a screenshot, which a transcript refers to as `images/DIGEST.png`."""
        if not images.REFERENCE.fullmatch(image_url):
            raise BadInput(f"{shorten(image_url, 80)!r} is not of the form images/DIGEST.png.")
        return await images.load(self._runtime.journal.files(self.id), image_url)

    async def retry(self) -> None:
        """Continue each failed episode from the step that failed."""
        await self._command("retry")

    async def cancel(self) -> None:
        """Start no more episodes. Those in flight are closed, and fail as `cancelled`."""
        await self._command("cancel")

    async def pause(self) -> None:
        """Take no more steps. This returns once no model call is in flight."""
        if not (state := await self._command("pause")).over:
            await drain((await self._runtime.connection()).client, self._runtime.journal, state)

    async def unpause(self, policy_version: Version | None = None) -> None:
        """Continue the run. Model calls record `policy_version`, by default the last one."""
        if not isinstance(policy_version, int | str | None):
            raise BadInput(f"The policy version is {policy_version!r}. Give an int or a str.")
        await self._command("unpause", policy_version)

    async def _command(self, command: Command, version: Version | None = None) -> RunState:
        state = await self._runtime.journal.run(self.id)
        await self._runtime.journal.command(state, command, version)
        await self._runtime.launch(state)
        return state

    async def _results(self, state: RunState) -> AsyncIterator[Result]:
        async for results in self._runtime.watch(state):
            for result in results:
                yield result
        if state.suspect and state.pending and not state.cancelled:
            raise PerdureError(f"Run {self.id} has halted: {state.suspect.cause}")
