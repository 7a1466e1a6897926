"""What a server's refusals have shown about how it wants to be asked.

Each of these refusals comes before any sampling, so asking again is no second sample.
"""

import re
from dataclasses import dataclass

from perdure.core.errors import Fault, FaultKind
from perdure.core.types import Json
from perdure.models.api import ModelApi
from perdure.models.finish import OVERFLOW

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_WINDOW = re.compile(r"context (?:length|window|size) (?:is|of) (\d+)", re.IGNORECASE)
# Newer vLLM says "at least", as it stops counting once the request cannot fit.
_PROMPT = re.compile(
    r"(?<!at least )\b(\d+) (?:input tokens|tokens from the input|in the messages|in your prompt)"
)
_SUM = re.compile(r"context limit: (\d+) \+ \d+ > (\d+)")


@dataclass
class Dialect:
    """How one model on one server wants its requests worded."""

    stream: bool
    """Whether to stream when the recipe leaves that open."""
    can_stream: bool = True
    stream_options: bool = True
    completion_tokens: bool = False
    """Whether the output limit has to be called `max_completion_tokens`."""

    def worded(self, api: ModelApi, body: Json, stream: bool | None) -> Json:
        body = dict(body)
        if self.completion_tokens and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if (self.stream and self.can_stream) if stream is None else stream:
            body |= api.stream_fields
            if not self.stream_options:
                body.pop("stream_options", None)
        return body

    def learn(self, sent: Json, fault: Fault) -> None:
        if fault.kind != FaultKind.MODEL_REJECTED:
            return
        if "max_tokens" in sent and re.search(r"use .?max_completion_tokens", fault.said, re.I):
            self.completion_tokens = True
        elif "stream_options" in sent and "stream_options" in fault.said:
            self.stream_options = False
        elif sent.get("stream") and re.search(r"\bstream(ing)?\b", fault.said, re.IGNORECASE):
            self.can_stream = False


def output_limit(body: Json) -> int | None:
    return next((body[key] for key in _LIMITS if isinstance(body.get(key), int)), None)


def fitted(body: Json, fault: Fault) -> Json | None:
    """Give the request with an output limit that fits the window, if the limit was at fault.

    If the server does not say how long the prompt is, it gets no limit, and stops at its window.
    """
    limit, said = output_limit(body), fault.said
    about_the_window = re.search(r"context|max_model_len|max_new_tokens", said, re.IGNORECASE)
    if not (fault.kind == OVERFLOW and limit and about_the_window):
        return None
    if not re.search(rf"\b{limit}\b", said):
        return None
    room = _room(said)
    # Some versions of SGLang refuse a request that fills the window exactly.
    if room is None or room == limit:
        return {key: value for key, value in body.items() if key not in _LIMITS}
    return body | {key: room for key in _LIMITS if key in body} if 0 < room < limit else None


def _room(said: str) -> int | None:
    if total := _SUM.search(said):
        return int(total[2]) - int(total[1])
    window, prompt = _WINDOW.search(said), _PROMPT.search(said)
    # OpenAI counts the tools apart from the messages.
    if window and prompt and "in the functions" not in said:
        return int(window[1]) - int(prompt[1])
    return None
