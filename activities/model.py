"""One model call, which runs only on a model queue."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import cast

from perdure.activities.measure import count_tokens
from perdure.activities.slots import CallSlots
from perdure.activities.step import Step
from perdure.agents.agent import StepAgent
from perdure.agents.gateway import calls, relay, transcript
from perdure.core.errors import Fault, FaultKind, Permanent
from perdure.core.plugins import returned
from perdure.core.text import parse_json
from perdure.core.types import Json
from perdure.journal import images
from perdure.journal.record import OUT_OF_TIME, AgentAction, Received, Record, Replied
from perdure.models.answer import Answer
from perdure.models.api import ModelApi, api_of, gateway_apis
from perdure.models.audit import Auditor, Truncated
from perdure.models.finish import FILTERED, OVERFLOW, UNPARSEABLE
from perdure.models.request import body_for, seeded
from perdure.models.server import ModelServer

_ABOUT_ARGUMENTS: dict[str, re.Pattern[str]] = {
    FaultKind.MODEL_REJECTED: re.compile(
        "argument|json|pars|expecting|unterminated", re.IGNORECASE
    ),
    # A 5xx is usually a passing fault, so it has to be plainer about the cause.
    FaultKind.MODEL_ERROR: re.compile(
        "arguments|JSONDecodeError|line \\d+,? column", re.IGNORECASE
    ),
}


class ModelClient:
    """A worker's model server, with what the worker has learnt of it."""

    def __init__(self, server: ModelServer, queue: str, slots: int) -> None:
        self.server, self.queue = server, queue
        self.auditor, self.slots = Auditor(server), CallSlots(slots)


class CallModel(Step):
    name = "model"
    _queued_at: float | None = None
    _called_at: float | None = None

    async def work(self) -> Record:
        if received := self.episode.transcript.unread:
            return self._read(received)
        if self.episode.call is None:
            return await self._call()
        return await self._relay(self.episode.call)

    async def on_timeout(self) -> Record:
        if self.budget.seconds > 0:
            await self._rule_out_an_outage()
        if self.budget.limit == "agent":
            return Replied(action=AgentAction(termination=OUT_OF_TIME))
        return await super().on_timeout()

    def waited(self) -> float:
        return (self._called_at or time.monotonic()) - self._queued_at if self._queued_at else 0

    @property
    def _client(self) -> ModelClient:
        assert self.services.model
        return self.services.model

    async def _rule_out_an_outage(self) -> None:
        """Time that ran out on a dead server is not the agent's doing, nor this call's."""
        server, budget, model = self._client.server, self.budget, self.plan.recipe.model
        await server.check()
        if budget.limit == "model":
            server.check_silence(budget.seconds / 2, "Calls are reaching limits.model.")
        if budget.limit != "agent":
            return
        first = not (self.episode.transcript.turns or self.episode.call)
        silent = first and server.silence() >= budget.seconds / 2
        name = model.name or next(iter(server.models), None)
        # It may have been a long sample after all, so it is not drawn again unasked.
        if silent or await self._client.auditor.has_hung(api_of(model), name):
            cause = f"limits.agent ran out while {server.url} was answering no call at all."
            raise Permanent(FaultKind.MODEL_TIMEOUT, cause)

    async def _call(self) -> Record:
        model, episode, said = self.plan.recipe.model, self.episode, self.episode.transcript
        agent, server = cast(StepAgent, self.agent), self._client.server
        row = deepcopy(self.row) if self.plan.recipe.agent.digest else self.row
        request = dict(returned(agent.request(row, self.seen_by_agent), dict, "request"))
        if not request.get("input"):
            raise Permanent(FaultKind.NO_PROMPT, "The row has no input, and seed() returned none.")
        if self.plan.traits.environment.stores_images:
            request["input"] = await images.expanded(self.files, request["input"])
        if len(server.models) == 1:
            request.setdefault("model", server.models[0])
        with _bad_request():
            body = body_for(model, request, said.reasoning_field)
        try:
            answer = await self._complete(api_of(model), body, said.turns + 1)
            if agent.keeps_history:
                reasoned = said.usage if any(i["type"] == "reasoning" for i in said.items) else None
                self._client.auditor.check_growth(answer, said.details, reasoned)
        except Fault as fault:
            ending = _agents_doing(fault, said.turns, [call.arguments for call in said.calls])
            if ending == OVERFLOW:
                return Replied(
                    action=self.action_from(agent.shorten(self.seen_by_agent), "shorten")
                )
            if ending:
                return Replied(action=AgentAction(termination=ending))
            raise
        items, reply = answer.items, answer.reply.since(said.token_sequence)
        if agent.takes_replies_as_they_are:
            return Replied(action=agent.read(episode, items, reply), reply=reply)
        return Received(items=items, reply=reply)

    def _read(self, received: Received) -> Replied:
        agent, episode = cast(StepAgent, self.agent), self.episode
        given = received.model_copy(deep=True)
        action = self.action_from(agent.read(self.seen_by_agent, given.items, given.reply), "read")
        # The raw reply is in the record before.
        read = Replied(action=action, reply=received.reply.model_copy(update={"raw": {}}))
        if agent.max_turns and agent.turns_taken(episode.after(read, "", 0)) >= agent.max_turns:
            last = replace(action, termination=action.termination or "max_turns")
            return read.model_copy(update={"action": last})
        return read

    async def _relay(self, number: int) -> Record:
        """Make a call for the gateway. The reply is kept whole, as its agent may read any of it."""
        model, server = self.plan.recipe.model, self._client.server
        asked, request = await calls.read(self.services.journal, self.episode.id, number)
        if len(server.models) == 1:
            request = request | {"model": server.models[0]}
        with _bad_request():
            api, body = relay.outward(self.plan, self.row, asked.api, request)
        try:
            answer = await self._complete(api, body, number + 1)
        except Fault as fault:
            spoken = gateway_apis(model)[asked.api]
            arguments = transcript.last_arguments(spoken, request)
            if ending := _agents_doing(fault, asked.earlier, arguments):
                refusal = relay.refusal(spoken, ending, fault.said)
                return Replied(action=AgentAction(termination=ending), reply=refusal)
            # An agent may try one API, and fall back on the other.
            if fault.kind == FaultKind.MODEL_REFUSED and api_of(model).path != api.path:
                raise Permanent(FaultKind.MODEL_REJECTED, str(fault)) from None
            raise
        return Replied(action=AgentAction(answer.items), reply=answer.reply)

    async def _complete(self, api: ModelApi, body: Json, turn: int) -> Answer:
        client, episode, body = self._client, self.episode, seeded(body, self._repeat)
        # Another worker may have made its earlier calls. A fork's were perhaps another server's.
        if episode.transcript.calls and not episode.branch:
            client.auditor.note_a_parsed_call(body)
        self._queued_at = time.monotonic()
        async with client.slots.calling((episode.id, episode.call)):
            self._called_at = time.monotonic()
            answer = await client.server.complete(
                api, body, episode.id, turn, self.plan.recipe.model
            )
            count_tokens(client.queue, answer.reply)
            answer = await client.auditor.checked(api, body, answer)
        if (version := self.gate.version_of(self.plan)) is None:
            return answer
        return answer._replace(reply=answer.reply.model_copy(update={"policy_version": version}))

    @property
    def _repeat(self) -> int:
        """Say which of its task's samples this is. A collector sends each as a run of its own."""
        if self.plan.episodes > 1:
            # The rollout's index would move when a run is given more repeats.
            return self.stored.copy_number << 32 | self.episode.id.repeat
        given, seeded = (
            self.row.get("_ng_rollout_index"),
            "seed" in self.plan.recipe.model.extra_body,
        )
        return given if isinstance(given, int) and seeded else 0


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
