"""From the bytes that a model server sends, streamed or not, to an answer."""

import json
import re
from collections.abc import AsyncIterator

from aiohttp import ClientResponseError

from perdure.core.errors import FaultKind, Transient
from perdure.core.plugins import plugin_fault, returned
from perdure.core.text import one_line, parse_json, redact
from perdure.core.types import Json
from perdure.models.answer import Answer
from perdure.models.api import ModelApi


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
    # This kind of error ends with a URL, which may be a proxy's and hold its password.
    said = f"{error.status} {error.message}" if isinstance(error, ClientResponseError) else error
    return one_line(re.sub(" ssl:(<.*?>|\\w+)", "", f"{type(error).__name__}: {said}"), 200)
