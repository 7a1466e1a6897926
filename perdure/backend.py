"""What a client holds open: the journal, Temporal and, when self-contained, its own workers."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from datetime import timedelta

from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import SearchAttributePair, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from perdure import attributes
from perdure.activities.follow import heartbeat_for
from perdure.errors import DamagedJournal
from perdure.gym.results import outcome_of
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal, UnknownRun
from perdure.journal.plan import Plan
from perdure.journal.run import Result, RunState
from perdure.journal.store import open_store
from perdure.log import log
from perdure.messages import RUN_WORKFLOW, Job
from perdure.planning import Draft, first_plan, next_plan, store_plan
from perdure.types import EpisodeId, Outcome, check_run_id
from perdure.workers import queues
from perdure.workers.connection import Connection, Location, connected
from perdure.workers.own import OwnWorkers

_POLL = 0.05
_CHECK_EVERY = 3


def new_id() -> str:
    return secrets.token_hex(6)


class Backend:
    """Nothing is started until it is needed, so bad input is refused with nothing to undo."""

    def __init__(self, location: Location, model_url: str | None = None) -> None:
        self.location = location
        self.journal = Journal(open_store(location.store))
        self.workers = OwnWorkers(self.journal, model_url)
        self._stack = AsyncExitStack()
        self._connecting = asyncio.Lock()
        self._connection: Connection | None = None

    async def aclose(self) -> None:
        try:
            await self.workers.aclose()
        finally:
            await self._stack.aclose()

    async def connection(self) -> Connection:
        async with self._connecting:
            if not self._connection:
                self._connection = await self._stack.enter_async_context(connected(self.location))
            return self._connection

    async def plan(
        self, run: str, draft: Draft, *, scope: str | None = None, mending: bool = False
    ) -> Plan:
        """Store the draft as a new run, or as the next revision of the run with that id."""
        while True:
            old = None
            with suppress(UnknownRun):
                old = await self.journal.plan(check_run_id(run))
            pool = draft.recipe.model.pool
            own = (
                queues.shared(pool) if self.location.address else queues.private(scope or run, pool)
            )
            if (old.queues if old else own).private:
                draft = replace(draft, recipe=await self.workers.pin_model(draft.recipe, old))
            plan = (
                await next_plan(self.journal, old, draft, mending=mending)
                if old
                else first_plan(run, draft, own)
            )
            if not old and self.location.address:
                await self.connection()
            if await store_plan(self.journal, plan, draft, old):
                self.workers.catalog.add(draft.code)
                return plan

    async def check_model(self, plan: Plan) -> None:
        if plan.queues.private and plan.recipe.model.url:
            await self.workers.reach(plan.recipe.model.url)

    async def serve(self, plan: Plan, *, model: bool = True) -> None:
        if plan.queues.private:
            await self.workers.start((await self.connection()).client, plan, model=model)

    async def resume(self, state: RunState) -> None:
        """Lift a cancellation or a halt, so that whatever is left to do gets done."""
        if (state.cancelled and state.pending) or state.resumable():
            await self.journal.command(state, "resume")

    async def launch(self, state: RunState) -> None:
        """See that a run with work to do has workers, and a dispatcher that reads its log."""
        if state.over:
            return
        plan, heartbeat = state.plan, heartbeat_for(state.plan)
        await self.serve(plan, model=not state.winding_down)
        await (await self.connection()).client.start_workflow(
            RUN_WORKFLOW,
            Job(run=plan.run, queue=plan.queues.dispatch, heartbeat=heartbeat),
            id=plan.run,
            task_queue=plan.queues.episodes,
            start_signal="wake",
            task_timeout=timedelta(seconds=heartbeat),
            search_attributes=TypedSearchAttributes(
                [SearchAttributePair(attributes.RUN, plan.run)]
            ),
            static_summary=f"{plan.tasks} tasks, {plan.episodes} episodes",
        )

    async def watch(self, state: RunState) -> AsyncIterator[list[Result]]:
        """Every result of the run, as they come, and an empty list while none does."""
        seen, checked = 0, time.monotonic()
        while True:
            news, seen, over = state.arrivals[seen:], len(state.arrivals), state.over
            yield [result for result in news if state.stands(result)]
            if over:
                await self._let_go(state)
                return
            await asyncio.sleep(_POLL)
            try:
                await self.journal.refresh(state)
                if time.monotonic() > checked + _CHECK_EVERY:
                    checked = time.monotonic()
                    await self._keep_alive(state)
            except (RPCError, OSError) as error:
                log.info("waiting for Temporal or the journal", run=state.plan.run, cause=error)

    async def outcome(self, plan: Plan, result: Result) -> Outcome:
        id = EpisodeId(plan.run, *result.slot)
        try:
            episode = await self.journal.episode(id)
        except DamagedJournal:
            if not result.failure:
                raise
            episode = Episode(id)
        if not result.failure and not episode.ended:
            self.journal.vouch(episode, episode.position + 1, "")
        row = await self.journal.row(plan, id.task)
        return outcome_of(plan, row, replace(episode, failure=result.failure))

    async def _keep_alive(self, state: RunState) -> None:
        """Terminating the run's workflow cancels the run. One lost otherwise is replaced."""
        self.workers.check()
        handle = (await self.connection()).client.get_workflow_handle(state.plan.run)
        try:
            status = (await handle.describe(rpc_timeout=timedelta(seconds=1))).status
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            status = None
        if status == WorkflowExecutionStatus.TERMINATED:
            await self.journal.command(state, "cancel")
        if status != WorkflowExecutionStatus.RUNNING:
            await self.launch(await self.journal.refresh(state))

    async def _let_go(self, state: RunState) -> None:
        """Keep the run's own workers just long enough for its workflow to close."""
        if self._connection and self.workers.serves(state.plan):
            with suppress(TimeoutError, RPCError, WorkflowFailureError):
                async with asyncio.timeout(2):
                    await self._connection.client.get_workflow_handle(state.plan.run).result()
            await self.workers.stop(state.plan)
