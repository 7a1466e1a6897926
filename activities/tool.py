"""One tool call, and whose doing it is when that goes wrong."""

from typing import Any

from temporalio import activity

from perdure.activities.attempt import Attempt
from perdure.activities.perform import Context, perform
from perdure.activities.resources import EnvironmentSteps
from perdure.core.errors import Fault, FaultKind, Permanent
from perdure.core.plugins import returned
from perdure.core.text import one_line
from perdure.environments.backend import TIMEOUT, ToolResult, failed
from perdure.environments.bad_values import BadValue
from perdure.journal.delta import diff
from perdure.journal.record import AgentAction, Record, ToolRan, Trouble
from perdure.workflows.messages import Progress, Step

_SLOW_TRIES = 2
"""One time-out may be a stall of the machine or the server. So many are the call's own."""
_STOPS = 3
"""A sandbox may be lost before a command is sent. If two new ones follow it, the command did it."""


class ToolStep(EnvironmentSteps):
    @activity.defn(name="tool")
    async def call(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._call, on_fault=self._on_fault)

    async def _call(self, context: Context) -> Record:
        episode = context.episode
        call = episode.transcript.pending[0]
        if not context.plan.recipe.environment.tools:
            raise Permanent(
                FaultKind.TOOL_NOT_GRANTED,
                f"The agent went to run {one_line(call.name, 80)}, but environment.tools is false: "
                "the verifier grades calls that were not run. Set agent.execute_tools to false.",
            )
        # The session has just been rebuilt without this call, so its server is alive and well.
        if episode.environment.losses.count(
            FaultKind.TOOL_TIMEOUT
        ) >= _SLOW_TRIES and _times_its_tools(context):
            return _timed_out(context, seconds=context.plan.recipe.limits.tool)
        return _record(
            context,
            returned(await self.backend(context).call(context.session, call), ToolResult, "call"),
        )

    def _on_fault(self, context: Context, fault: Fault) -> Record | None:
        again = (
            fault.kind == FaultKind.SESSION_LOST
            and context.episode.environment.losses.count(FaultKind.SESSION_LOST) + 1 >= _STOPS
        )
        if again and (wrecked := self.backend(context).wrecked(context.session)):
            return _record(context, wrecked, cut_off=True)
        if loss := self.record_loss(context, fault):
            return loss
        tries = Attempt(context.step).in_a_row(fault)
        if isinstance(fault, BadValue) and tries >= context.step.tries:
            seen = failed(context.session, fault.name, fault.for_the_model, str(fault))
            return _record(context, seen)
        if (
            fault.kind == FaultKind.TOOL_TIMEOUT
            and tries >= _SLOW_TRIES
            and _times_its_tools(context)
        ):
            return _timed_out(context)
        return None


def _times_its_tools(context: Context) -> bool:
    """A sandbox or a desktop stops its commands sooner, and a stepwise judge is no tool."""
    return not (
        context.plan.traits.environment.runs_commands or context.episode.environment.stepwise
    )


def _timed_out(context: Context, **fields: Any) -> Record:
    limit, name = (
        context.plan.recipe.limits.tool,
        one_line(context.episode.transcript.pending[0].name, 80),
    )
    told = f"The call was given up after {limit:g} s."
    seen = failed(context.session, TIMEOUT, told, f"{name}() outlasted limits.tool, {limit:g} s")
    return _record(context, seen, cut_off=True, **fields)


def _record(context: Context, seen: ToolResult, **fields: Any) -> Record:
    episode = context.episode
    call = episode.transcript.pending[0]
    action = returned(context.agent.observe(episode, call, seen), AgentAction, "observe")
    # An episode that was made from another cannot begin again, so its score is never held.
    if seen.cause and not episode.branch:
        fields["trouble"] = Trouble(cause=seen.cause, episodes=context.plan.episodes)
    return ToolRan(
        action=action,
        invalid=seen.invalid,
        result=None if action.items == seen.items(call) else seen.digest(call),
        tool_error=seen.error or ("bad_arguments" if seen.invalid else None),
        environment=diff(episode.environment.state, seen.state),
        **fields,
    )
