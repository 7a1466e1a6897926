"""Staying with a run until it is over: writing its files, showing its progress, summing it up."""

import shlex
from urllib.parse import quote

from perdure import attributes
from perdure.backend import Backend
from perdure.cli.folder import Folder
from perdure.cli.progress import progress
from perdure.cli.summary import summary_lines
from perdure.cli.terminal import say
from perdure.gym.files import FAILURES, ROLLOUTS, GymFiles
from perdure.journal.run import RunState
from perdure.text import count


async def attend(backend: Backend, state: RunState, folder: Folder, *, stay: bool = True) -> int:
    """The exit status. The caller has claimed the folder."""
    files = GymFiles(folder.path, state, backend.outcome)
    await files.open(backend.journal)
    if not state.over:
        await backend.launch(state)
        await _introduce(backend, state)
        if not stay:
            return 0
    try:
        with progress(state) as update:
            async for results in backend.watch(state):
                for result in results:
                    await files.add(result)
                update()
    finally:
        await files.close()
        say("", f"Run {state.plan.run}", *summary_lines(state))
        say(f"  {'rollouts':<12} {folder.path / ROLLOUTS}", *_advice(state, folder))
    failed = any(result.failure for result in state.results.values())
    return int(failed or len(state.results) < state.plan.episodes)


async def _introduce(backend: Backend, state: RunState) -> None:
    plan, done = state.plan, len(state.results) - len(state.requeued)
    so_far = f", {done:,} done already" if done else ""
    say(f"Run {plan.run}: {count(plan.episodes, 'episode')}{so_far}.")
    if ui := (await backend.connection()).ui_url:
        query = quote(f'{attributes.RUN.name}="{plan.run}"')
        say(f"Temporal UI: {ui}/namespaces/default/workflows?query={query}")
    if state.paused:
        say("It is paused, and goes on after `perdure unpause`.")


def _advice(state: RunState, folder: Folder) -> list[str]:
    path = shlex.quote(str(folder.path))
    if not state.over:
        if state.plan.queues.private:
            return ["", "Stopped. Finished steps are kept: run the same command again to go on."]
        return [
            "",
            "The run goes on with its workers. Run the same command again to follow it,",
            f"or stop it with: perdure cancel {path}",
        ]
    if state.suspect:
        return [
            "",
            f"Halted, as this would fail every episode: {state.suspect.cause}",
            "Mend that, then run the same command again to go on.",
        ]
    advice = []
    if state.pending:
        advice += ["", "Cancelled. The same `perdure run` command starts the pending episodes."]
    if any(result.failure for result in state.results.values()):
        advice += ["", f"Failures are in {folder.path / FAILURES}. To go on: perdure retry {path}"]
    return advice
