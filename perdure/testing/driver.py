"""Taking an episode's steps one after another, where a workflow would schedule them."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any

import httpx
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from perdure.activities.causes import spelt_out
from perdure.activities.model import ModelStep
from perdure.agents.gateway.gateway import Gateway
from perdure.client.revisions import first_plan, store_plan
from perdure.client.validate import drafted
from perdure.core.connections import Connections
from perdure.core.errors import Exhausted, PerdureError, Permanent
from perdure.core.types import EpisodeId, Failure, Outcome, StepName
from perdure.journal.journal import Journal
from perdure.journal.lifecycle import closing_steps
from perdure.journal.memory import MemoryStore
from perdure.journal.plan import Plan
from perdure.journal.record import Replied
from perdure.models.server import ModelServer
from perdure.recipe.resolve import RecipeSource, Setting, resolve
from perdure.results.rollout import outcome_of
from perdure.testing.scripts import Script, ScriptedTransport
from perdure.workers import queues
from perdure.workers.episodes import episode_activities
from perdure.workflows.messages import Progress, Step
from perdure.workflows.policies import POLICIES, budget

_MAX_ATTEMPTS = 50


def play(recipe: RecipeSource | type, task: Mapping[str, Any], model: Script | str = ()) -> Outcome:
    """Play one episode. `model` is a script, or the URL of a server.

    The recipe may be an environment's class. Steps are retried as in a run, but with no waits.
    """
    return asyncio.run(play_async(recipe, task, model))


async def play_async(
    recipe: RecipeSource | type, task: Mapping[str, Any], model: Script | str = ()
) -> Outcome:
    """This is `play` for a test that has an event loop of its own."""
    source = {"environment": recipe} if isinstance(recipe, type) else recipe
    checked, journal = (
        resolve(source, [Setting("repeats", 1, "play()")]).check(),
        Journal(MemoryStore()),
    )
    with drafted(checked, [task]) as draft:
        run = secrets.token_hex(6)
        await store_plan(journal, first_plan(run, draft, queues.private(run, "test")), draft, None)
    script = ScriptedTransport(() if isinstance(model, str) else model)
    if isinstance(model, str):
        server = ModelServer(model)
    else:
        server = ModelServer("http://scripted/v1", httpx.AsyncClient(transport=script))
    async with AsyncExitStack() as stack:
        for each in (server, connections := Connections()):
            await stack.enter_async_context(aclosing(each))
        await server.check()
        driver = _Driver(journal, await journal.plan(run), connections, server)
        async with aclosing(driver.gateway):
            outcome = await driver.play()
    if script.error:
        raise script.error
    return outcome


class _Driver:
    def __init__(
        self, journal: Journal, plan: Plan, connections: Connections, server: ModelServer
    ) -> None:
        self._journal, self._plan, self._at = journal, plan, Progress()
        self._id, self.gateway = EpisodeId(plan.run, 0, 0), Gateway(journal, self)
        self._activities: dict[str, Callable[..., Any]] = {
            "model": ModelStep(journal, server).call,
            **episode_activities(connections, self.gateway),
        }

    async def play(self) -> Outcome:
        while self._at.due and not self._at.round:
            result = await self._take(self._step(self._at.due))
            if isinstance(result, Progress):
                self._at = result
                continue
            for name in closing_steps(self._at.due, self._at.lost):
                closed = await self._take(self._step(name, failure=result))
                if isinstance(closed, Failure):
                    raise PerdureError(closed.cause)
                self._at = closed
        row = await self._journal.row(self._plan, 0)
        return outcome_of(self._plan, row, await self._journal.episode(self._id))

    async def answer(self, id: EpisodeId, number: int) -> Replied:
        """Make a model call for the gateway."""
        while not isinstance((call := await self._journal.episode(id, number)).last, Replied):
            step = self._step("model", call=number, position=1, digest=call.digest)
            if isinstance(failure := await self._take(step), Failure):
                cause = await spelt_out(self._journal.files(id.run), failure.cause)
                raise (Permanent if failure.permanent else Exhausted)(failure.kind, cause)
        return call.last

    async def abandon(self, id: EpisodeId, number: int) -> None:
        """The gateway has already cancelled the task that makes the call."""

    def _step(self, name: StepName, **more: Any) -> Step:
        at, limits = self._at, self._plan.recipe.limits
        fields = {"position": at.position, "digest": at.digest, "round": 0, "revision": 0} | more
        allowed = {"budget": budget(name, limits, at), "tries": POLICIES[name].tries}
        return Step(episode=str(self._id), name=name, **fields, **allowed)

    async def _take(self, step: Step) -> Progress | Failure:
        details: list[Any] = []
        for attempt in range(1, _MAX_ATTEMPTS):
            temporal = ActivityEnvironment()
            temporal.info = replace(temporal.info, attempt=attempt, heartbeat_details=details[-1:])
            temporal.on_heartbeat = details.append
            try:
                progress: Progress = await temporal.run(self._activities[step.name], step)
                return progress
            except ApplicationError as error:
                if error.non_retryable:
                    return Failure.model_validate(error.details[0])
                said = await spelt_out(self._journal.files(self._id.run), error.message)
        raise PerdureError(f"The {step.name} step would wait for ever: {said}")
