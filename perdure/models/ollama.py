"""Ollama answers 200 to a prompt that is over its context, after dropping the oldest messages."""

import json
from contextlib import suppress

from perdure.core.reply import Reply
from perdure.core.types import Json
from perdure.models.server import ModelServer


async def window_of(server: ModelServer, reply: Reply) -> int | None:
    """Give the context length that the model is loaded with, or None if this is not Ollama."""
    if reply.raw.get("system_fingerprint") == "fp_ollama":
        name = reply.details["model"]
        with suppress(LookupError, TypeError):
            for model in (await server.ask("../api/ps"))["models"]:
                if model["name"].lower() in (name.lower(), f"{name.lower()}:latest"):
                    return int(model["context_length"])
    return None


async def drops_a_message(server: ModelServer, body: Json, window: int) -> bool:
    """Say whether the prompt renders the same without its oldest message. Nothing is sampled."""
    messages = body["messages"]
    droppable = [n for n, message in enumerate(messages[:-1]) if message["role"] != "system"]
    # A token is at least a byte, and the template's own words get a wide margin.
    if not droppable or len(json.dumps(body)) + 1000 < window:
        return False

    async def rendered(messages: list[Json]) -> object:
        only_render = {"messages": messages, "max_tokens": 1, "_debug_render_only": True}
        found = await server.ask("chat/completions", body | only_render)
        # Before it had that switch, Ollama would answer, and count the prompt's tokens.
        return found.get("_debug_info") or (found.get("usage") or {}).get("prompt_tokens")

    whole = await rendered(messages)
    return bool(whole) and whole == await rendered(
        messages[: droppable[0]] + messages[droppable[0] + 1 :]
    )
