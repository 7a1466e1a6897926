"""An episode's transcript, pieced together from what its agent sent and what it got."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from perdure.core.items import assistant_message, by_model, type_of, user_message
from perdure.core.types import Json, ToolCall
from perdure.journal.episode import Episode
from perdure.journal.record import Record
from perdure.models.wire import function_call


def of_reply(episode: Episode, request: Json, kept: int, answer: Record) -> Json:
    """A record's fields. The first `kept` messages of the request have been seen before."""
    assert answer.reply
    sent = list(_items(_history(request)[kept:]))
    reply = answer.reply.since(episode.token_sequence).model_copy(update={"raw": {}})
    if not episode.turns:
        return {"prompt": sent, "items": answer.items, "reply": reply}
    awaited = {call["call_id"] for call in _unanswered(episode.items)}
    news = [
        item
        for item in reversed(list(takewhile(lambda item: not by_model(item), reversed(sent))))
        if item["type"] == "message" or item.get("call_id") in awaited
    ]
    return {"items": (*news, *answer.items), "reply": reply}


def of_tool(episode: Episode, number: int, request: Json) -> Json:
    """A call that the model itself wrote is in the transcript already."""
    name, arguments = request["name"], request["arguments"]
    call = function_call(f"gateway_{number}", request)
    for written in _unanswered(episode.items):
        with suppress(ValueError, RecursionError):
            if (written["name"], json.loads(written["arguments"])) == (name, arguments):
                return {"calls": [ToolCall(**call | {"call_id": written["call_id"]})]}
    return {"items": [call], "calls": [ToolCall(**call)]}


def last_arguments(request: Json) -> list[str]:
    """Those of the tool calls in the model's last turn."""
    items = list(_items(_history(request)))[::-1]
    after = next((n for n, item in enumerate(items) if by_model(item)), 0)
    turn = takewhile(by_model, items[after:])
    return [str(item.get("arguments")) for item in turn if item["type"] == "function_call"]


def _unanswered(items: Sequence[Json]) -> list[Json]:
    calls: dict[str, Json] = {}
    for item in items:
        if item["type"] == "function_call":
            calls.pop(item["call_id"], None)
            calls[item["call_id"]] = item
        elif item["type"] == "function_call_output":
            calls.pop(item["call_id"], None)
    return list(calls.values())


def _history(request: Json) -> list[Json]:
    given = request.get("messages") or request.get("input") or []
    return given if isinstance(given, list) else [user_message(given)]


def _items(history: list[Json]) -> Iterator[Json]:
    """From either API's form. What the model's server accepts may still be of any shape."""
    for given in history:
        role, content = given.get("role"), _content(given.get("content"))
        if role == "tool" or type_of(given) == "function_call_output":
            id = str(given.get("tool_call_id") or given.get("call_id"))
            output = _content(given["output"]) if "output" in given else content
            yield {"type": "function_call_output", "call_id": id, "output": output}
        elif type_of(given) == "function_call":
            yield function_call(given.get("call_id"), given)
        elif role == "assistant":
            yield assistant_message("msg_given", "") | {"content": content}
            with suppress(TypeError, AttributeError):
                for call in given.get("tool_calls") or ():
                    yield function_call(call.get("id"), call.get("function"))
        elif role in ("system", "developer", "user"):
            yield user_message(content) | {"role": role}


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, list):
        return [_part(part) for part in content]
    return content if isinstance(content, str) else json.dumps(content) if content else ""


def _part(part: Any) -> Json:
    match part:
        case {"text": str(text)}:
            return {"type": "input_text", "text": text}
        case {"image_url": str(url)} | {"image_url": {"url": str(url)}}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_text", "text": json.dumps(part)}
