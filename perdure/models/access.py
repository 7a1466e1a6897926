"""The headers that a model server is sent. They are read anew for each call, and never stored."""

import os

from multidict import CIMultiDict

from perdure.core.errors import BadInput
from perdure.models.api import api_of
from perdure.recipe.schema import ModelSpec
from perdure.recipe.variables import filled, variable


def headers_for(model: ModelSpec, *, azure: bool) -> CIMultiDict[str]:
    """Give the headers. Raise BadInput if a variable is unset, or holds what no header can."""
    headers = CIMultiDict({"Content-Type": "application/json"})
    api = api_of(model)
    if model.key_variable:
        key = variable(model.key_variable, "model.key_variable")
    else:
        key = os.environ.get(api.key_variable or "", "").strip()
    headers.update(api.headers(_checked(key, str(model.key_variable or api.key_variable))))
    if key and azure:
        headers["api-key"] = key
    for name, value in model.headers.items():
        headers[name] = _checked(filled(value, f"model.headers.{name}"), f"model.headers.{name}")
    return headers


def unset_variable(model: ModelSpec) -> str | None:
    """Name the variable that a key would be taken from, if it holds none."""
    name = model.key_variable or api_of(model).key_variable
    return None if model.headers or os.environ.get(name or "", "").strip() else name


def _checked(value: str, source: str) -> str:
    if not (value.isascii() and value.isprintable()):
        raise BadInput(f"{source} holds characters that no key or header has. Set it again.")
    return value
