"""From the bytes that a model server sends, streamed or not, to an answer."""

import json
import re
from collections.abc import AsyncIterator

import httpx

from perdure.core.errors import FaultKind, Permanent, Transient
from perdure.core.plugins import plugin_fault, returned
from perdure.core.text import one_line, parse_json, redact, well_formed
from perdure.core.types import Json
from perdure.models.answer import Answer
from perdure.models.api import ModelApi

MAX_REPLY = 64 * 1024 * 1024
MAX_STREAM = 4 * MAX_REPLY


def is_stream(response: httpx.Response) -> bool:
    return response.is_success and "text/event-stream" in response.headers.get("content-type", "")


async def read_body(response: httpx.Response, api: ModelApi | None) -> str:
    if not (api and is_stream(response)):
        chunks = [chunk async for chunk in _up_to(MAX_REPLY, response)]
        return b"".join(chunks).decode("utf-8-sig", "replace")
    try:
        body = await api.assemble(events(_up_to(MAX_STREAM, response)))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{response.url} sent a stream that cannot be read ({error_name(error)})."
        raise Transient(FaultKind.MODEL_BAD_REPLY, cause) from None
    # A character may have been split between two events.
    return well_formed(json.dumps(body, ensure_ascii=False))


async def events(chunks: AsyncIterator[bytes]) -> AsyncIterator[Json]:
    """Yield the JSON in each server-sent event, or raise ValueError."""
    pending = bytearray()
    async for chunk in chunks:
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                field, _, data = line.decode(errors="replace").partition(":")
                if field == "data" and data.strip() not in ("", "[DONE]"):
                    yield json.loads(data)


async def _up_to(most: int, response: httpx.Response) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.aiter_bytes():
        if (size := size + len(chunk)) > most:
            raise Permanent(
                FaultKind.MODEL_BAD_REPLY, f"{response.url} sent over {most >> 20} MiB, the limit."
            )
        yield chunk


def decoded(api: ModelApi, url: str, text: str, label: str) -> Answer:
    try:
        body = parse_json(text)
        # Some gateways send an error with status 200, and a stream has no other way to.
        if body.get("error") and not body.get("choices"):
            raise api.classify(url, None, json.dumps({"error": body["error"]}), None)
        answer = returned(api.decode(body, label), Answer, "decode")
        if api.relaying:
            # Decoding moves the token ids out of a body, and an agent may read any of it.
            whole = answer.reply.model_copy(update={"raw": parse_json(text), "echo": None})
            return Answer(answer.items, whole)
        return answer
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        sent = one_line(redact(text[:4000]), 300)
        problem = plugin_fault(error) or error_name(error)
        cause = f"{url} sent no usable reply ({problem}): {sent}"
        raise Transient(FaultKind.MODEL_BAD_REPLY, cause) from None


def error_name(error: Exception) -> str:
    return one_line(re.sub(" ssl:(<.*?>|\\w+)", "", f"{type(error).__name__}: {error}"), 200)
