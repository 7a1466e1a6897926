"""A whole reply as server-sent events. It is recorded first, so it arrives in one burst."""

import json
from collections.abc import Iterator

from perdure.core.types import Json


def events(api: str, request: Json, reply: Json) -> bytes:
    if api == "chat":
        options = request.get("stream_options")
        chunks = _chunks(reply, isinstance(options, dict) and bool(options.get("include_usage")))
        return "".join(
            f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")
        ).encode()
    return "".join(
        f"event: {event['type']}\ndata: {json.dumps(event | {'sequence_number': n})}\n\n"
        for n, event in enumerate(_response(reply))
    ).encode()


def _chunks(reply: Json, usage: bool) -> Iterator[Json]:
    about = {k: v for k, v in reply.items() if k != "usage"} | {"object": "chat.completion.chunk"}
    for n, choice in enumerate(reply["choices"]):
        delta, index = dict(choice["message"]), choice.get("index", n)
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": i} for i, call in enumerate(calls)]
        rest = {key: value for key, value in choice.items() if key != "message"}
        yield about | {"choices": [rest | {"index": index, "delta": delta, "finish_reason": None}]}
        end = {"index": index, "delta": {}, "finish_reason": choice.get("finish_reason") or "stop"}
        yield about | {"choices": [end]}
    if usage:
        yield about | {"choices": [], "usage": reply.get("usage")}


def _response(reply: Json) -> Iterator[Json]:
    begun: Json = reply | {"status": "in_progress", "output": [], "usage": None}
    yield {"type": "response.created", "response": begun}
    yield {"type": "response.in_progress", "response": begun}
    for n, item in enumerate(reply["output"]):
        at = {"output_index": n, "item_id": item.get("id")}
        blank, within = _within(item)
        yield {"type": "response.output_item.added", "output_index": n, "item": item | blank}
        yield from (event | at for event in within)
        yield {"type": "response.output_item.done", "output_index": n, "item": item}
    ending = "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}


def _within(item: Json) -> tuple[Json, list[Json]]:
    """What an item lacks when it is announced, and the events that then supply it."""
    match item:
        case {"type": "function_call", "arguments": str(text)}:
            kind = "response.function_call_arguments"
            done = {"type": f"{kind}.done", "arguments": text, "name": item.get("name")}
            return {"arguments": ""}, [{"type": f"{kind}.delta", "delta": text}, done]
        case {"type": "message", "content": list(parts)}:
            inner = [e | {"content_index": n} for n, part in enumerate(parts) for e in _part(part)]
            return {"content": []}, inner
    return {}, []


def _part(part: Json) -> Iterator[Json]:
    is_text = part.get("type") == "output_text"
    yield {"type": "response.content_part.added", "part": part | ({"text": ""} if is_text else {})}
    if is_text:
        yield {"type": "response.output_text.delta", "delta": part.get("text"), "logprobs": []}
        yield {"type": "response.output_text.done", "text": part.get("text"), "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}
