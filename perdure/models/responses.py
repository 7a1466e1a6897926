"""The Responses API, which is also the form that transcripts are kept in."""

from perdure.core.items import ECHO, type_of
from perdure.core.reply import Reply
from perdure.core.types import Json
from perdure.models import streams
from perdure.models.finish import CUT_OFF, REFUSAL, PutOff, ending_of
from perdure.models.wire import Answer, check_sampled, details, function_call, take_tokens

PATH = "responses"
assemble = streams.response


def encode(request: Json, reasoning_field: str | None) -> Json:
    if request.get("background"):
        raise ValueError("`background` is not supported: each model call waits for its reply")
    # A fork may have begun on a Chat Completions server.
    if isinstance(items := request.get("input"), list) and any(ECHO in item for item in items):
        return request | {"input": [{k: v for k, v in i.items() if k != ECHO} for i in items]}
    return request


def decode(body: Json, label: str) -> Answer:
    status = body.get("status") or "completed"
    if status == "cancelled":
        raise PutOff("model_error", "The model server cancelled the call.")
    if status not in ("completed", "incomplete") or not isinstance(body["output"], list):
        raise ValueError(f"its status is {status!r}")
    tokens = take_tokens(body["output"][-1]) if body["output"] else None
    items = tuple(_item(item, f"call_{label}_{n}") for n, item in enumerate(body["output"]))
    reason = (body.get("incomplete_details") or {}).get("reason")
    ending = ending_of(reason or CUT_OFF) if reason or status == "incomplete" else None
    parts = (part for item in items if item["type"] == "message" for part in item["content"])
    if not ending and any(part.get("type") == "refusal" for part in parts):
        ending = REFUSAL
    about = details(body, label, ending, ("input", "output"))
    if ending == CUT_OFF and not reason and not items:
        raise ValueError("it is incomplete, with no output and no reason")
    reply = Reply(raw=body, details=about, ending=ending, tokens=tokens)
    return check_sampled(Answer(items, reply))


def _item(item: Json, spare_id: str) -> Json:
    match kind := type_of(item):
        case "function_call":
            return item | function_call(item.get("call_id") or spare_id, item)
        case "message":
            content = item.get("content") or []
            parts = (
                [{"type": "output_text", "text": content}] if isinstance(content, str) else content
            )
            return item | {"type": kind, "role": "assistant", "content": list(map(_part, parts))}
    return item


def _part(part: Json) -> Json:
    """Gym refuses text without its list of annotations."""
    is_text = part.get("type") == "output_text"
    return part | {"annotations": part.get("annotations") or []} if is_text else part
