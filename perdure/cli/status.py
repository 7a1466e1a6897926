"""perdure status."""

import asyncio
import json
from dataclasses import asdict
from pathlib import Path

from temporalio.service import RPCError

from perdure.cli.folder import Folder
from perdure.cli.summary import summary_lines
from perdure.cli.terminal import clock, say
from perdure.errors import BadInput
from perdure.gym.metrics import summary
from perdure.inspection import InFlight, dispatcher_trouble, in_flight, waits_for
from perdure.journal.journal import Journal
from perdure.journal.run import RunState
from perdure.journal.store import open_store
from perdure.text import count, one_line
from perdure.workers.connection import Location, dial
from perdure.workers.embedded import Embedded

_SHOWN = 10


def show(path: Path, as_json: bool) -> None:
    asyncio.run(_show(Folder(path), as_json))


async def _show(folder: Folder, as_json: bool) -> None:
    content = folder.read()
    state = await Journal(open_store(content.location.store)).run(content.run)
    stopped = state.plan.queues.private and not folder.has_writer()
    episodes, waiting = await _live(content.location.today(), state, stopped)
    phase = _phase(state, stopped)
    halt = state.suspect.cause if state.suspect and state.over else None
    if as_json:
        live = {"waiting_for": waiting, "in_flight": [asdict(episode) for episode in episodes]}
        return say(json.dumps({"state": phase, **summary(state), "halt": halt, **live}, indent=1))
    say(f"Run {content.run}: {phase}", *summary_lines(state))
    if halt:
        say(f"  {'halted by':<12} {halt}")
    for reason, number in waiting.items():
        say(f"  {'waiting for':<12} {one_line(reason, 400)} ({count(number, 'episode')})")
    if episodes:
        say("", "Longest in their step:", *map(_line, episodes[:_SHOWN]))


async def _live(
    location: Location, state: RunState, stopped: bool
) -> tuple[list[InFlight], dict[str, int]]:
    left = state.plan.episodes - len(state.results) + len(state.requeued)
    if state.over:
        return [], {}
    if stopped:
        return [], dict.fromkeys(
            ["the same `perdure run` command"] + ["`perdure unpause`"] * state.paused, left
        )
    ports = Embedded(location.home).running()
    if not (address := location.address or (ports and ports.address)):
        return [], {"Temporal, which is starting": left}
    try:
        async with asyncio.timeout(20):
            temporal = await dial(location, address)
            episodes = await in_flight(temporal, state)
            trouble = await dispatcher_trouble(temporal, state)
    except (BadInput, RPCError, TimeoutError):
        return [], {f"Temporal at {address}, which does not answer": left}
    return episodes, {trouble: left} if trouble else waits_for(state, episodes)


def _phase(state: RunState, stopped: bool) -> str:
    if not state.over:
        return "stopped" if stopped else "paused" if state.paused else "running"
    cut_short = state.pending or any(r.termination == "cancelled" for r in state.results.values())
    return (
        "cancelled" if state.cancelled and cut_short else "halted" if state.suspect else "finished"
    )


def _line(episode: InFlight) -> str:
    line = f"  {episode.episode_id}  {episode.step or 'between steps'}  {clock(episode.age)}"
    if episode.last_error:
        line += f"  attempt {episode.attempt}, after: {one_line(episode.last_error, 200)}"
    return line
