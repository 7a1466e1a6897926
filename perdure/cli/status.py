"""perdure status."""

import asyncio
from dataclasses import asdict, dataclass, field
from pathlib import Path

from temporalio.service import RPCError

from perdure.cli.folder import Folder
from perdure.cli.summary import summary_lines
from perdure.cli.terminal import clock, say
from perdure.client.bottleneck import Limit, QueueLoad, latency, limit, loads
from perdure.client.runtime import Runtime
from perdure.client.status import (
    MOST,
    InFlight,
    dispatcher_trouble,
    explained,
    in_flight,
    waits_for,
)
from perdure.core import strict_json
from perdure.core.errors import BadInput
from perdure.core.text import count, one_line
from perdure.journal.files import Files
from perdure.journal.run import RunState
from perdure.journal.store import open_store
from perdure.results.metrics import summary
from perdure.workers.connection import Location, dial
from perdure.workers.embedded import Embedded

_SHOWN = 10
_PARTS = {"model": "the model", "workers": "the episode workers", "temporal": "Temporal"}


def show(path: Path, as_json: bool) -> None:
    asyncio.run(_show(Folder(path), as_json))


@dataclass
class _Live:
    waiting_for: dict[str, int]
    in_flight: list[InFlight] = field(default_factory=list)
    queues: list[QueueLoad] = field(default_factory=list)
    limit: Limit | None = None


async def _show(folder: Folder, as_json: bool) -> None:
    content = folder.read()
    location = content.location.today()
    state = await Runtime(location).find(content.run)
    stopped = state.plan.queues.private and not folder.has_writer()
    live, phase = await _live(location, state, stopped), _phase(state, stopped)
    halt = state.suspect.cause if state.suspect and state.over else None
    if as_json:
        return say(
            strict_json.dumps(
                {"state": phase, **summary(state), "halt": halt, **asdict(live)}, indent=1
            )
        )
    say(f"Run {content.run}: {phase}", *summary_lines(state))
    if halt:
        say(f"  {'halted by':<12} {halt}")
    for reason, number in live.waiting_for.items():
        say(f"  {'waiting for':<12} {one_line(reason, 400)} ({count(number, 'episode')})")
    if len(state.running) >= MOST and live.in_flight:
        say(f"  {'sampled':<12} {len(live.in_flight)} of the episodes in flight")
    if live.limit:
        say(f"  {'limited by':<12} {_PARTS[live.limit.part]}: {live.limit.reason}")
    if live.queues:
        say("", "Queues:", *map(_queue_line, live.queues))
    if live.in_flight:
        say("", "Longest in their step:", *map(_line, live.in_flight[:_SHOWN]))


async def _live(location: Location, state: RunState, stopped: bool) -> _Live:
    left = state.plan.episodes - len(state.results) + len(state.requeued)
    if state.over:
        return _Live({})
    if stopped:
        needs = ["the same `perdure run` command"] + ["`perdure unpause`"] * state.paused
        return _Live(dict.fromkeys(needs, left))
    ports = Embedded(location.home).running()
    if not (address := location.address or (ports and ports.address)):
        return _Live({"Temporal, which is starting": left})
    try:
        async with asyncio.timeout(30):
            temporal = await dial(location, address)
            delay = await latency(temporal, state.plan.queues)
            files = Files(open_store(location.store), state.plan.run)
            episodes = await explained(files, await in_flight(temporal, state))
            steps, model = queues = await loads(temporal, state.plan.queues, episodes)
            trouble = await dispatcher_trouble(temporal, state)
    except BadInput as refusal:
        return _Live({str(refusal): left})
    except (RPCError, TimeoutError):
        return _Live({f"Temporal at {address}, which does not answer": left})
    return _Live(
        {trouble: left} if trouble else waits_for(state, episodes),
        episodes,
        queues,
        None if state.paused else limit(episodes, steps, model, delay),
    )


def _queue_line(queue: QueueLoad) -> str:
    oldest = f", the oldest for {clock(queue.oldest)}" if queue.backlog else ""
    return (
        f"  {queue.name}  {count(len(queue.workers), 'worker')}, {queue.backlog:,} waiting{oldest}"
    )


def _phase(state: RunState, stopped: bool) -> str:
    if not state.over:
        return "stopped" if stopped else "paused" if state.paused else "running"
    cut_short = state.pending or any(r.termination == "cancelled" for r in state.results.values())
    return (
        "cancelled" if state.cancelled and cut_short else "halted" if state.suspect else "finished"
    )


def _line(episode: InFlight) -> str:
    step = episode.step or ("on a worker" if episode.started else "between steps")
    line = f"  {episode.episode_id}  {step}  {clock(episode.age)}"
    if episode.last_error:
        line += f"  attempt {episode.attempt}, after: {one_line(episode.last_error, 200)}"
    return line
