"""A request on its way to the model, and the reply on its way back."""

from collections.abc import AsyncIterator
from copy import deepcopy
from dataclasses import dataclass

from perdure.core.items import tool_fields
from perdure.core.reply import Reply
from perdure.core.tokens import with_tokens
from perdure.core.types import Json
from perdure.journal.plan import Plan
from perdure.journal.record import Record
from perdure.models.finish import CUT_OFF, OVERFLOW
from perdure.models.request import APIS, body_for, passed_on
from perdure.models.wire import Answer, ModelApi
from perdure.recipe.rows import PARAMS, params_of


@dataclass
class _Whole:
    """An API whose replies keep their token ids."""

    api: ModelApi
    PATH: str

    def encode(self, request: Json, reasoning_field: str | None) -> Json:
        return self.api.encode(request, reasoning_field)

    def decode(self, body: Json, label: str) -> Answer:
        answer = self.api.decode(deepcopy(body), label)
        return Answer(answer.items, answer.reply.model_copy(update={"raw": body, "echo": None}))

    async def assemble(self, chunks: AsyncIterator[Json]) -> Json:
        return await self.api.assemble(chunks)


def outward(plan: Plan, row: Json, api: str, request: Json) -> tuple[ModelApi, Json]:
    """Gym's agents count on their model server to speak Responses for a model that cannot."""
    if plan.traits.agent.needs_translation and api == "responses":
        api, body = (
            plan.recipe.model.api,
            body_for(plan.recipe.model, params_of({PARAMS: request}), None),
        )
    else:
        body = passed_on(plan.recipe.model, params_of(row), api, request)
    return _Whole(APIS[api], APIS[api].PATH), body


def inward(plan: Plan, api: str, request: Json, answer: Record) -> Json:
    reply = answer.reply
    assert reply
    if not (plan.traits.agent.needs_translation and api == "responses"):
        return _with_its_cut_off(reply)
    # Gym takes all three token fields or none.
    tokens = reply.tokens
    whole = tokens and tokens.log_probs and None not in tokens.log_probs and answer.items
    on_last = [(len(answer.items) - 1, tokens)] if tokens and whole else []
    params = params_of({PARAMS: request})
    return {
        **({} if plan.recipe.model.api == "chat" else reply.raw),
        **reply.details,
        **tool_fields(params, tuple(params.get("tools", ()))),
        "object": "response",
        "output": with_tokens(answer.items, on_last, sending=False),
    }


def _with_its_cut_off(reply: Reply) -> Json:
    """If the server took a cut-off reply for a whole one, its agent would run half a call."""
    if (reply.details.get("incomplete_details") or {}).get("reason") != CUT_OFF:
        return reply.raw
    if "choices" not in reply.raw:
        return reply.raw | {key: reply.details[key] for key in ("status", "incomplete_details")}
    first, *others = reply.raw["choices"]
    return reply.raw | {"choices": [first | {"finish_reason": "length"}, *others]}


def error(message: str, code: str, kind: str = "invalid_request_error") -> Json:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def refusal(ending: str, said: str) -> Reply:
    """The server's own words, by which an agent may know to shorten its history."""
    code = "context_length_exceeded" if ending == OVERFLOW else ending
    return Reply(raw=error(said, code), details={})
