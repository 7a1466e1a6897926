"""Classifying a model server's errors, in one place: by code, then status, then wording."""

import json
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure.core.errors import Fault, FaultKind, Permanent, Transient, Unavailable
from perdure.core.text import one_line, redact
from perdure.core.types import Json
from perdure.models.finish import FILTERED, OVERFLOW, UNPARSEABLE, PutOff

MAX_WAIT = 120
_PAUSED = "paused"

_CODES = {
    code: kind
    for kind, codes in {
        OVERFLOW: "context_length_exceeded context_window_exceeded exceed_context_size_error "
        "request_too_large",
        FILTERED: "content_filter content_policy_violation responsibleaipolicyviolation "
        "invalid_prompt moderation_blocked image_content_policy_violation data_inspection_failed",
        UNPARSEABLE: "tool_use_failed output_parse_failed",
        FaultKind.MODEL_REFUSED: "invalid_api_key authentication_error model_not_found "
        "insufficient_quota budget_exceeded billing_hard_limit_reached billing_not_active",
        FaultKind.MODEL_BUSY: "rate_limit_exceeded rate_limit_error overloaded_error "
        "server_is_overloaded",
        FaultKind.MODEL_REJECTED: "invalid_image invalid_image_format invalid_image_url "
        "invalid_base64_image",
    }.items()
    for code in codes.split()
}


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_CONTEXT_FULL = _words(
    r"context[ _]?(length|size|window|limit)|max_model_len|max_seq_len",
    r"maximum (model|prompt|input|allowed) length|(prompt|input|string)( is)? too long",
    r"input token count.* exceeds|input tokens exceed|current length is \d+ while limit",
    r"`inputs` tokens \+ `max_new_tokens`|max_tokens must be at least 1, got -",
    r"(request( entity| body)?|payload) too large|at most [1-9]\d* image|too many images",
    r"range of input length|exceeded model token limit|prompt exceeds max|maximum allowed token",
    r"reduce the length of the messages",
)
_FLAGGED = _words(
    r"content[ _]?(management )?(policy|filter)|moderation|was flagged|content exists risk",
    r"inappropriate content|violates usage guidelines",
)
# vLLM with gpt-oss, llama.cpp, Ollama and Bedrock answer a miswritten tool call with an error.
_MODEL_MISWROTE = _words(
    r"tokens remaining in message header|HarmonyError|while expecting start token",
    r"unknown (channel|recipient):|Failed to parse input at pos|error parsing tool call",
    r"XML syntax error|tool_use_failed|invalid sequence as part of ToolUse",
)
_SPENT = _words(
    r"budget has been exceeded|ExceededBudget|insufficient[ _](quota|balance|credits)",
    r"credit balance is too",
)
_MISCONFIGURED = _words(
    r"enable-auto-tool-choice|tool-call-parser|requires --jinja|does not support tools",
    r"model_not_found|invalid model|not a valid model|invalid_api_key|api key not valid",
    r"at most 0 image",
)
# A proxy that lists its models is there, though the server behind it is not.
_AWAY_BEHIND = _words(
    r"Connection (error|refused)|Cannot connect to host|Server disconnected|generation aborted",
)


def classify(url: str, status: int | None, body: str, retry_after: str | None) -> Fault:
    """Give the fault for an error. `status` is None if it came in the body of a 200."""
    error = _error_in(body)
    message = one_line(redact(str(error.get("message") or body or "(no message)")), 1000)
    cause = f"{url} answered {status or 'with an error'}: {message}"
    # A validation error quotes the request, where any words at all may stand.
    said = re.split(r"""input\\?["']:""", body[:4000])[0]
    kind = _by_code(error) or _by_status(status or _status_in(error), said)
    # This is OpenAI's word for a request that alone is over the rate limit, so no wait can help.
    if kind == FaultKind.MODEL_BUSY and "request too large" in said.lower():
        kind = OVERFLOW
    fault = _fault(kind, cause, _wait(retry_after))
    fault.said = message
    return fault


def _by_code(error: Json) -> str | None:
    inner = error.get("innererror")
    codes = (error.get("code"), error.get("type"), isinstance(inner, dict) and inner.get("code"))
    return next(filter(None, (_CODES.get(str(code).lower()) for code in codes)), None)


def _by_status(status: int, said: str) -> str:
    if status < 400 or status in (401, 402, 404, 405) or _SPENT.search(said):
        return FaultKind.MODEL_REFUSED
    if status == 429:
        return FaultKind.MODEL_BUSY
    if status == 413:
        return OVERFLOW
    if status == 503:
        return _PAUSED
    if _MODEL_MISWROTE.search(said):
        return UNPARSEABLE
    if _MISCONFIGURED.search(said):
        return FaultKind.MODEL_REFUSED
    # No 5xx is an overflow: llama.cpp words a cache that other requests have filled the same way.
    if status in (408, 425) or status >= 500:
        return _PAUSED if _AWAY_BEHIND.search(said) else FaultKind.MODEL_ERROR
    if _FLAGGED.search(said):
        return FILTERED
    if status == 403:
        return FaultKind.MODEL_FORBIDDEN
    return OVERFLOW if _CONTEXT_FULL.search(said) else FaultKind.MODEL_REJECTED


def _fault(kind: str, cause: str, wait: float | None) -> Fault:
    if kind == FaultKind.MODEL_BUSY:
        return Unavailable(kind, cause, retry_after=wait)
    if kind == _PAUSED:
        return PutOff(FaultKind.MODEL_ERROR, cause, retry_after=wait)
    return (
        Transient(kind, cause, retry_after=wait)
        if kind == FaultKind.MODEL_ERROR
        else Permanent(kind, cause)
    )


def _error_in(body: str) -> Json:
    """Give the error object in a body. Gemini wraps it in a list, and xAI's is plain text."""
    with suppress(ValueError, LookupError, AttributeError, TypeError, RecursionError):
        found = json.loads(body)
        found = found[0] if isinstance(found, list) else found
        error = found.get("error") or found
        return found | {"message": error} if isinstance(error, str) else dict(error)
    return {}


def _status_in(error: Json) -> int:
    code = str(error.get("code"))
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    return 400 if error.get("type") == "invalid_request_error" else 500


def _wait(hint: str | None) -> float | None:
    """Give the seconds to wait: at least those asked for, up to a cap, with random jitter."""
    if hint is None:
        return None
    try:
        seconds = float(hint)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(hint).timestamp() - time.time()
        except (ValueError, OverflowError):
            return None
    return min(seconds if seconds > 0.1 else 0.1, MAX_WAIT) * random.uniform(1, 1.25)
