"""The headers that a model server is sent. They are read anew for each call, and never stored."""

import httpx

from perdure.core.errors import BadInput
from perdure.core.text import api_key
from perdure.recipe.schema import ModelSpec
from perdure.recipe.variables import filled, variable


def headers_for(model: ModelSpec, *, azure: bool) -> httpx.Headers:
    """Raises BadInput if a variable is not set, or holds what no header can."""
    headers = httpx.Headers({"Content-Type": "application/json"})
    key = variable(model.key_variable, "model.key_variable") if model.key_variable else api_key()
    if _checked(key, model.key_variable or "OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
        if azure:
            headers["api-key"] = key
    for name, value in model.headers.items():
        headers[name] = _checked(filled(value, f"model.headers.{name}"), f"model.headers.{name}")
    return headers


def _checked(value: str, source: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise BadInput(f"{source} holds characters that no key or header has. Set it again.")
    return value
