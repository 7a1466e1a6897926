"""An episode: the order of its steps.

    seed → open agent → (model call → tool call*)* → close agent → verify → close resources

Each step is an activity that retries alone and writes one record to the journal. It returns the
step that is due next, as journal/lifecycle.py decides, and a line whose step is not due does
nothing. So the same lines begin, continue and retry an episode.
A step that finds the environment lost sends the episode back to the seed, which rebuilds it.

An agent that owns its loop has `activate` in place of the model call: it waits for whatever that
agent next asks of the gateway. Its model calls are workflows of their own, in call.py.
"""

import asyncio

from temporalio import workflow
from temporalio.exceptions import FailureError

with workflow.unsafe.imports_passed_through():
    from perdure.workflows.messages import EPISODE_WORKFLOW, Progress, Start

from perdure.workflows.steps import Steps, despite_cancellation


@workflow.defn(name=EPISODE_WORKFLOW)
class EpisodeWorkflow:
    @workflow.init
    def __init__(self, start: Start) -> None:
        self.steps = Steps(start)

    @workflow.run
    async def run(self, start: Start) -> Progress:
        try:
            await self.play()
            while self.steps.lost:
                await self.play()
        except (FailureError, asyncio.CancelledError) as error:
            self.steps.fail(error)
        await despite_cancellation(self.close())
        return self.steps.conclude()

    async def play(self) -> None:
        steps = self.steps
        await steps.take("seed")
        await steps.take("open_agent")
        while steps.due in ("activate", "model", "tool"):
            await steps.take("activate")
            await steps.take("model")
            while steps.due == "tool":
                await steps.take("tool")
        await steps.take("close_agent")
        await steps.take("verify")

    async def close(self) -> None:
        """Every path ends here. The agent is still open only if its turn was cut short."""
        await self.steps.close("close_agent")
        await self.steps.close("close_resources")
        await self.steps.close("outcome")

    @workflow.signal
    def set_paused(self, paused: bool) -> None:
        """A paused episode finishes its step in flight and takes no other."""
        self.steps.paused = paused
