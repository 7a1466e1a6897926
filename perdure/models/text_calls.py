"""Finding a tool call that the server's parser has left in a reply's text."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto

# These open a call in the formats of Hermes, Qwen, GLM, Llama, Mistral, DeepSeek, Kimi and others.
_OPENING = re.compile(
    r"<\|?(?:\w+:)?(?:tool_?calls?(?:_begin)?|function_calls?|python_tag|call)\|?>"
    r"|\[TOOL_CALLS\]|<\uff5ctool\u2581call\u2581begin\uff5c>|<function=|to=functions\.",
    re.IGNORECASE,
)
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)
_MOST = 20


class TextCall(Enum):
    SOUND = auto()
    """A working parser would have taken it."""
    MISWRITTEN = auto()


def text_call(text: str, tools: Collection[str]) -> TextCall | None:
    text = text.strip()
    for opening, _ in zip(_OPENING.finditer(text), range(_MOST), strict=False):
        rest = text[opening.end() :].lstrip()
        if rest.startswith(("{", "[")):
            return TextCall.SOUND if _json_call(rest, tools) else TextCall.MISWRITTEN
        if set(re.findall(r"[\w-]+", rest[:100])[:4]) & set(tools):
            return TextCall.SOUND
    bare = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
    pythonic = re.fullmatch(r"\[(\w+)\(.*\)\]", bare, re.DOTALL)
    if _json_call(bare, tools) or (pythonic and pythonic[1] in tools):
        return TextCall.SOUND
    return None


def _json_call(text: str, tools: Collection[str]) -> bool:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        call = json.JSONDecoder().raw_decode(text)[0]
        call = call[0] if isinstance(call, list) else call
        return call["name"] in tools and bool({"arguments", "parameters"} & call.keys())
    return False
