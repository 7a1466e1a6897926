"""What a reply's finish reason means. An unknown reason never counts as a normal end."""

from perdure.core.errors import FaultKind, Transient

CUT_OFF = "max_output_tokens"
OVERFLOW = "context_overflow"
FILTERED = "content_filter"
REFUSAL = "refusal"
REPETITION = "repetition"
UNPARSEABLE = "unparseable_reply"
LEFT_AS_TEXT = "unparsed_tool_call"

_ENDINGS = {
    reason: ending
    for ending, reasons in {
        None: "stop tool_calls function_call tool_call tool_use end_turn stop_sequence eos "
        "eos_token complete completed",
        CUT_OFF: "length max_tokens max_output_tokens",
        OVERFLOW: "model_length model_context_window_exceeded",
        FILTERED: "content_filter content_filtered safety sensitive recitation blocklist "
        "prohibited_content spii guardrail_intervened error_toxic",
        REFUSAL: "refusal",
        REPETITION: "repetition repetition_truncation",
        UNPARSEABLE: "malformed_function_call unexpected_tool_call too_many_tool_calls "
        "malformed_tool_use",
    }.items()
    for reason in reasons.split()
}
_ABORTS = ("abort", "aborted", "server_interrupted")


class PutOff(Transient):
    """The server is paused, or dropped the call on purpose, as it does to load new weights."""


def ending_of(reason: object, native: object = None) -> str | None:
    """Give the ending, or None for a normal one. Raise PutOff or ValueError for a broken reply.

    A proxy gives `native`, the model server's own word, and calls all that it does not know `stop`.
    """
    words = [_word(reason), *([_word(native)] if native else [])]
    if abort := next((word for word in words if word in _ABORTS), None):
        raise PutOff(FaultKind.MODEL_ERROR, f"The model server aborted the call, with {abort!r}.")
    outer = _ENDINGS.get(words[0])
    if not outer and (unknown := [word for word in words if word not in _ENDINGS]):
        raise ValueError(f"its finish reason, {unknown[0]!r}, is no normal end")
    return _ENDINGS.get(words[-1]) or outer


def incomplete_reason(ending: str | None) -> str | None:
    """Map an ending to one of the Responses API's two reasons for an incomplete reply."""
    if ending in (CUT_OFF, OVERFLOW, REPETITION):
        return CUT_OFF
    return FILTERED if ending == FILTERED else None


def _word(reason: object) -> str:
    """Normalise a reason. Gemini writes some as `function_call_filter: MALFORMED_FUNCTION_CALL`."""
    return str(reason).rpartition(":")[2].strip().lower()
