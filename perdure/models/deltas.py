"""Adding up the JSON fragments of a streamed reply, in all the ways that servers send them."""

from typing import Any

from perdure.core.types import Json

_GROWING_TEXT = frozenset(
    (
        "content",
        "refusal",
        "reasoning",
        "reasoning_content",
        "arguments",
        "text",
        "thinking",
        "summary",
    )
)
_SENT_IN_PARTS = frozenset(("choices", "tool_calls", "reasoning_details", "thinking_blocks"))
_NUMBERED_FOR_THE_STREAM = ("tool_calls", "thinking_blocks")


class _Text(list[str]):
    """The pieces of a string. They are joined once, since adding to a string copies it."""


def merge(whole: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict):
            merge(_place(whole, key, dict), value)
        elif isinstance(value, list) and key in _SENT_IN_PARTS:
            for piece in value:
                merge(_continued(_place(whole, key, list), piece), piece)
        elif isinstance(value, list) and key != "prompt_token_ids":
            _place(whole, key, list).extend(value)
        elif isinstance(value, str) and (key in _GROWING_TEXT or key == "name"):
            text = _place(whole, key, _Text)
            # Some servers repeat a tool's name in each chunk, and some send it in pieces.
            if key != "name" or value != "".join(text):
                text.append(value)
        elif value or whole.get(key) is None:
            whole[key] = value


def _place(whole: Json, key: str, kind: type) -> Any:
    if type(whole.get(key)) is not kind:
        whole[key] = kind()
    return whole[key]


def _continued(entries: list[Json], piece: Json) -> Json:
    """Find or add the entry for a piece. Gemini gives all its calls one index, or none."""
    for entry in reversed(entries):
        if entry.get("index") == piece.get("index"):
            differs = any(
                entry.get(key) and piece.get(key) and entry[key] != piece[key]
                for key in ("id", "type")
            )
            if not (
                differs or entry.get("signature") or entry.get("data") or _next_call(entry, piece)
            ):
                return entry
            break
    entries.append({})
    return entries[-1]


def _next_call(entry: Json, piece: Json) -> bool:
    """With neither an index nor an id, only a name after whole arguments shows a new call."""
    if piece.get("index") is not None or not (piece.get("function") or {}).get("name"):
        return False
    return "".join((entry.get("function") or {}).get("arguments") or ()).rstrip().endswith("}")


def joined(value: Any, key: str = "") -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, dict):
        dropped = "index" if key in _NUMBERED_FOR_THE_STREAM else None
        return {name: joined(inner, name) for name, inner in value.items() if name != dropped}
    if isinstance(value, list) and key in _SENT_IN_PARTS:
        return [joined(entry, key) for entry in value]
    return value
