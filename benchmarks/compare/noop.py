"""Temporal's own price: workflows with the six activities of Perdure's episode, which do nothing.

    python -P noop.py EPISODES IN_FLIGHT

It uses Perdure's embedded server and client settings, and prints each episode that it finishes.
"""

import asyncio
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.workers.connection import connected
from perdure.workers.location import Location

_PAYLOAD = "x" * 250
_TIMEOUT = timedelta(minutes=10)


@activity.defn
async def echo(payload: str) -> str:
    return payload


@workflow.defn
class Nothing:
    @workflow.run
    async def run(self) -> None:
        for queue in ("episodes", "episodes", "model", "episodes", "episodes", "episodes"):
            await workflow.execute_activity(
                echo, _PAYLOAD, task_queue=queue, start_to_close_timeout=_TIMEOUT
            )


async def main(episodes: int, in_flight: int) -> None:
    waiting = iter(range(episodes))

    async def play() -> None:
        for n in waiting:
            await client.execute_workflow(Nothing.run, id=str(n), task_queue="episodes")
            print("finished", n)

    async with (
        connected(Location.find()) as (client, _),
        Worker(client, task_queue="model", activities=[echo], max_concurrent_activities=in_flight),
        Worker(
            client,
            task_queue="episodes",
            workflows=[Nothing],
            activities=[echo],
            max_concurrent_activities=in_flight,
            workflow_runner=UnsandboxedWorkflowRunner(),
        ),
    ):
        await asyncio.gather(*(play() for _ in range(in_flight)))


if __name__ == "__main__":
    asyncio.run(main(*map(int, sys.argv[1:])))
