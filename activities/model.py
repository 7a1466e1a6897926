"""One model call. This is the only step on a model queue."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from temporalio import activity

from perdure.activities.perform import Context, Paused, perform
from perdure.agents.agent import StepAgent
from perdure.agents.gateway import calls, relay, transcript
from perdure.core.errors import Fault, FaultKind, Permanent
from perdure.core.plugins import returned
from perdure.core.text import parse_json
from perdure.core.types import Json
from perdure.journal import images
from perdure.journal.journal import Journal
from perdure.journal.record import AgentAction, Received, Record, Replied
from perdure.models.answer import Answer
from perdure.models.api import ModelApi, api_of, gateway_apis
from perdure.models.audit import Auditor, Truncated
from perdure.models.finish import FILTERED, OVERFLOW, UNPARSEABLE
from perdure.models.request import body_for, seeded
from perdure.models.server import ModelServer
from perdure.workflows.messages import Progress, Step

_ABOUT_ARGUMENTS: dict[str, re.Pattern[str]] = {
    FaultKind.MODEL_REJECTED: re.compile(
        "argument|json|pars|expecting|unterminated", re.IGNORECASE
    ),
    # A 5xx is usually a passing fault, so it has to be plainer about the cause.
    FaultKind.MODEL_ERROR: re.compile(
        "arguments|JSONDecodeError|line \\d+,? column", re.IGNORECASE
    ),
}


class ModelStep:
    def __init__(self, journal: Journal, server: ModelServer) -> None:
        self.journal, self._server = journal, server
        self._auditor = Auditor(server)

    @activity.defn(name="model")
    async def call(self, step: Step) -> Progress:
        return await perform(self.journal, step, self._unless_paused, self._rule_out_an_outage)

    async def _unless_paused(self, context: Context) -> Record:
        """Temporal knows that this step has begun, so a pause is either seen here, or waits."""
        if context.step.call is None and (received := context.episode.transcript.unread):
            return _read(context, received)
        if (gate := await self.journal.gate(context.plan.run)).closed:
            raise Paused
        record = await (self._call if context.step.call is None else self._relay)(context)
        version = gate.version_of(context.plan)
        if isinstance(record, Received | Replied) and record.reply and version is not None:
            reply = record.reply.model_copy(update={"policy_version": version})
            return record.model_copy(update={"reply": reply})
        return record

    async def _rule_out_an_outage(self, context: Context) -> None:
        """Time that ran out on a dead server is not the agent's doing, nor this call's."""
        server, budget = self._server, context.step.budget
        await server.check()
        if budget.limit == "model":
            server.check_silence(budget.seconds / 2, "Calls are reaching limits.model.")
        if budget.limit != "agent":
            return
        model = context.plan.recipe.model
        first = not (context.episode.transcript.turns or context.step.call)
        name = model.name or next(iter(server.models), None)
        # It may have been a long sample after all, so it is not drawn again unasked.
        if (first and server.silence() >= budget.seconds / 2) or await self._auditor.has_hung(
            api_of(model), name
        ):
            cause = f"limits.agent ran out while {server.url} was answering no call at all."
            raise Permanent(FaultKind.MODEL_TIMEOUT, cause)

    async def _call(self, context: Context) -> Record:
        model, episode = context.plan.recipe.model, context.episode
        agent = cast(StepAgent, context.agent)
        request = dict(returned(agent.request(context.row, episode), dict, "request"))
        if not request.get("input"):
            raise Permanent(FaultKind.NO_PROMPT, "The row has no input, and seed() returned none.")
        if context.plan.traits.environment.stores_images:
            request["input"] = await images.expanded(context.files, request["input"])
        if len(self._server.models) == 1:
            request.setdefault("model", self._server.models[0])
        with _bad_request():
            body = body_for(model, request, episode.transcript.reasoning_field)
        try:
            answer = await self._complete(
                context, api_of(model), body, episode.transcript.turns + 1
            )
            if agent.keeps_history:
                said = episode.transcript
                thought = any(item["type"] == "reasoning" for item in said.items)
                self._auditor.check_growth(answer, said.details, said.usage if thought else None)
        except Fault as fault:
            arguments = [call.arguments for call in episode.transcript.calls]
            if ending := _agents_doing(fault, episode.transcript.turns, arguments):
                if ending == OVERFLOW:
                    return Replied(action=agent.shorten(episode))
                return Replied(action=AgentAction(termination=ending))
            raise
        items, reply = answer.items, answer.reply.since(episode.transcript.token_sequence)
        if agent.takes_replies_as_they_are:
            return Replied(action=agent.read(episode, items, reply), reply=reply)
        return Received(items=items, reply=reply)

    async def _relay(self, context: Context) -> Record:
        """For the gateway. The reply is kept whole, since its agent may read any of it."""
        recipe, id, number = context.plan.recipe, context.episode.id, context.step.call or 0
        asked, request = await calls.read(self.journal, id, number)
        if len(self._server.models) == 1:
            request = request | {"model": self._server.models[0]}
        with _bad_request():
            api, body = relay.outward(context.plan, context.row, asked.api, request)
        try:
            answer = await self._complete(context, api, body, number + 1)
        except Fault as fault:
            spoken = gateway_apis(recipe.model)[asked.api]
            arguments = transcript.last_arguments(spoken, request)
            if ending := _agents_doing(fault, asked.earlier, arguments):
                refusal = relay.refusal(spoken, ending, fault.said)
                return Replied(action=AgentAction(termination=ending), reply=refusal)
            # An agent may try one API, and fall back on the other.
            if fault.kind == FaultKind.MODEL_REFUSED and api_of(recipe.model).path != api.path:
                raise Permanent(FaultKind.MODEL_REJECTED, str(fault)) from None
            raise
        return Replied(action=AgentAction(answer.items), reply=answer.reply)

    async def _complete(self, context: Context, api: ModelApi, body: Json, turn: int) -> Answer:
        id, model = context.episode.id, context.plan.recipe.model
        body = seeded(body, _repeat(context))
        # Another worker may have made its earlier calls. A fork's were perhaps another server's.
        if context.episode.transcript.calls and not context.episode.branch:
            self._auditor.note_a_parsed_call(body)
        answer = await self._server.complete(api, body, id, turn, model)
        return await self._auditor.checked(api, body, answer)


def _read(context: Context, received: Received) -> Replied:
    agent, episode = cast(StepAgent, context.agent), context.episode
    action = returned(agent.read(episode, received.items, received.reply), AgentAction, "read")
    # The raw reply is in the record before.
    read = Replied(action=action, reply=received.reply.model_copy(update={"raw": {}}))
    if agent.max_turns and agent.turns_taken(episode.after(read, "", 0)) >= agent.max_turns:
        last = replace(action, termination=action.termination or "max_turns")
        return read.model_copy(update={"action": last})
    return read


def _repeat(context: Context) -> int:
    """Which of its task's samples this is. A collector sends each as an episode of its own."""
    plan = context.plan
    if plan.episodes > 1:
        # Not the rollout's index, which moves when a run is given more repeats.
        return context.stored.copy_number << 32 | context.episode.id.repeat
    given = context.row.get("_ng_rollout_index")
    return given if isinstance(given, int) and "seed" in plan.recipe.model.extra_body else 0


@contextmanager
def _bad_request() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Permanent(FaultKind.BAD_REQUEST, f"{error}.") from None


def _agents_doing(fault: Fault, earlier_calls: int, arguments: list[str]) -> str | None:
    """A refusal of what the agent itself wrote ends its turn, and earns it no second sample."""
    if isinstance(fault, Truncated) and earlier_calls:
        return OVERFLOW
    if fault.kind == UNPARSEABLE or (fault.kind in (OVERFLOW, FILTERED) and earlier_calls):
        return fault.kind
    if fault.kind == FILTERED and re.search(r"\boutput\b", fault.said, re.IGNORECASE):
        return FILTERED
    blames = fault.kind in _ABOUT_ARGUMENTS and _ABOUT_ARGUMENTS[fault.kind].search(fault.said)
    # Only the last turn's calls: the server has already accepted the earlier ones.
    if blames and not all(map(_is_object, arguments)):
        return "history_rejected"
    return None


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(parse_json(arguments), dict)
    except ValueError:
        return False
