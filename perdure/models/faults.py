"""What a model server's error means. Each is classified here, once."""

import json
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from perdure.errors import Fault, Permanent, Transient, Unavailable
from perdure.journal.run import REFUSED
from perdure.text import one_line, redact

OVERFLOW = "context_overflow"
UNPARSEABLE = "unparseable_reply"
MAX_WAIT = 120

# As vLLM, SGLang, llama.cpp, TGI, OpenAI and others put it.
_CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window|limit)|maximum model length|max_model_len|max_seq_len"
    r"|(prompt|input) is too long|input token count.* exceeds|maximum allowed length"
    r"|`inputs` tokens \+ `max_new_tokens`|max_tokens must be at least 1, got -",
    re.IGNORECASE,
)
# llama.cpp, Ollama and Groq answer with an error when the model writes a malformed tool call.
_MODEL_MISWROTE = re.compile("Failed to parse input at pos|error parsing tool call|tool_use_failed")
_HITS_EVERY_CALL = re.compile(
    r"enable-auto-tool-choice|tool-call-parser|requires --jinja|does not support tools"
    r"|insufficient_quota|model_not_found|invalid model|not a valid model|invalid_api_key"
    r"|api key not valid",
    re.IGNORECASE,
)


def classify(url: str, status: int, body: str, retry_after: str | None) -> Fault:
    message = one_line(redact(_message(body)), 1000)
    fault = _sorted(f"{url} answered {status}: {message}", status, body, retry_after)
    fault.said = message
    return fault


def _sorted(cause: str, status: int, body: str, retry_after: str | None) -> Fault:
    # A validation error quotes the request, where any words at all may stand.
    said = re.split(r"""input\\?["']:""", body[:4000])[0]
    if _MODEL_MISWROTE.search(said):
        return Permanent(UNPARSEABLE, cause)
    if status in (401, 402, 403, 404, 405) or status < 400 or _HITS_EVERY_CALL.search(said):
        return Permanent(REFUSED, cause)
    # OpenAI's word for a request that alone is over the rate limit, and so can never be served.
    if status == 429 and "request too large" not in said.lower():
        return Unavailable("model_busy", cause, retry_after=_wait(retry_after))
    # Never a 5xx: llama.cpp words a cache that other requests have filled in the same way.
    if status in (400, 413, 422) and _CONTEXT_FULL.search(said):
        return Permanent(OVERFLOW, cause)
    if status in (408, 425) or status >= 500:
        return Transient("model_error", cause, retry_after=_wait(retry_after))
    return Permanent("model_rejected", cause)


def _message(body: str) -> str:
    with suppress(ValueError, AttributeError, RecursionError):
        found = json.loads(body)
        found = found.get("error") or found
        return str(found if isinstance(found, str) else found.get("message") or body)
    return body or "(no message)"


def _wait(hint: str | None) -> float | None:
    """Seconds to wait: no fewer than asked, up to a cap, and spread so that callers part ways."""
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
