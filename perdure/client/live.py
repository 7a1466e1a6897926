"""What Temporal knows of a run under way, as `perdure status --json` gives it."""

import asyncio
from dataclasses import asdict

from temporalio.service import RPCError

from perdure.client.bottleneck import latency, limit, loads
from perdure.client.status import MOST, dispatcher_trouble, explained, in_flight, waits_for
from perdure.core.errors import BadInput
from perdure.core.types import Json
from perdure.journal.files import Files
from perdure.journal.run import RunState
from perdure.journal.store import open_store
from perdure.workers.connection import dial
from perdure.workers.embedded import Embedded
from perdure.workers.location import Location


async def ask_temporal(location: Location, state: RunState, left: int) -> Json:
    """Give the run's live status. `left` is the number of episodes that have yet to end."""
    ports = Embedded(location.home).running()
    if not (address := location.address or (ports and ports.address)):
        return {"waiting_for": {"Temporal, which is starting": left}}
    try:
        async with asyncio.timeout(30):
            temporal = await dial(location, address)
            delay = await latency(temporal, state.plan.queues)
            files = Files(open_store(location.store), state.plan.run)
            episodes = await explained(files, await in_flight(temporal, state))
            steps, model = queues = await loads(temporal, state.plan.queues, episodes)
            trouble = await dispatcher_trouble(temporal, state)
    except BadInput as refusal:
        return {"waiting_for": {str(refusal): left}}
    except (RPCError, TimeoutError):
        return {"waiting_for": {f"Temporal at {address}, which does not answer": left}}
    slowest = None if state.paused else limit(episodes, steps, model, delay)
    return {
        "waiting_for": {trouble: left} if trouble else waits_for(state, episodes),
        "in_flight": list(map(asdict, episodes)),
        "queues": list(map(asdict, queues)),
        "limit": slowest and asdict(slowest),
    } | ({"sampled": len(episodes)} if len(state.running) >= MOST else {})
