"""Finding a tool call that the server's parser has left in a reply's text."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from itertools import islice

# These open a call in the formats of Hermes, Qwen, GLM, Llama, Mistral, DeepSeek, Kimi and others.
_OPENING = re.compile(
    r"<\|?(?:\w+:|\uff5cDSML\uff5c)?(?:tool_?calls?(?:_begin|_start)?|function_calls?"
    r"|python_tag|call)\|?>|\[TOOL_CALLS\]|<\uff5ctool\u2581call\u2581begin\uff5c>|<function="
    r"|to=functions\.|\bfunctools(?=\[)",
    re.IGNORECASE,
)
_PYTHONIC = re.compile(r"\[([\w.-]+)\(.*\)\]", re.DOTALL)
_MOST = 20


class TextCall(Enum):
    SOUND = auto()
    """A working parser would have taken it."""
    MISWRITTEN = auto()


def text_call(text: str, tools: Collection[str]) -> TextCall | None:
    text = text.strip()
    for opening in islice(_OPENING.finditer(text), _MOST):
        rest = text[opening.end() :].lstrip()
        if re.match(r"\[?\s*\{", rest):
            sound = _after_a_json_call(rest, tools) is not None
            return TextCall.SOUND if sound else TextCall.MISWRITTEN
        words = re.findall(r"[\w.-]+", rest[:120])[:5]
        if any(word.removeprefix("functions.") in tools for word in words):
            return TextCall.SOUND
        if opening[0] == "<function=" or rest.startswith("<function="):
            return TextCall.MISWRITTEN
    # Without an opening, a call has to be the last thing said, or it may be an example.
    for start in islice(re.finditer(r'\{\s*"(?:name|type)"\s*:', text), _MOST):
        after = _after_a_json_call(text[start.start() :], tools)
        if after is not None and not after.strip("]` \n"):
            return TextCall.SOUND
    pythonic = _PYTHONIC.fullmatch(text)
    return TextCall.SOUND if pythonic and pythonic[1] in tools else None


def _after_a_json_call(text: str, tools: Collection[str]) -> str | None:
    """If the text begins with a call to one of the tools, give what follows the call."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        found, end = json.JSONDecoder().raw_decode(text)
        call = found[0] if isinstance(found, list) else found
        if call["name"] in tools and {"arguments", "parameters"} & call.keys():
            return text[end:]
    return None
