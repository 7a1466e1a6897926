"""A method as a tool: its schema for the model, and the check of what the model sends."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.core.text import one_line
from perdure.core.types import Json


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    def __init__(self, name: str, method: Callable[..., Any]) -> None:
        hints = get_type_hints(method, include_extras=True)
        parameters = list(inspect.signature(method).parameters.values())[1:]
        if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            raise TypeError("a tool's arguments need names: no *args, **kwargs or /")
        self._names = [parameter.name for parameter in parameters]
        # The fields have aliases, so that an argument may be called `json`, `schema` or `_id`.
        fields: dict[str, Any] = {
            f"argument_{n}": _field(parameter, hints.get(parameter.name, Any))
            for n, parameter in enumerate(parameters)
        }
        self._arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = self._arguments.model_json_schema(schema_generator=_Untitled)
        del schema["title"]
        self.schema: Json = {
            "type": "function",
            "name": name,
            "description": inspect.getdoc(method) or "",
            "parameters": schema,
            "strict": False,
        }

    def bind(self, arguments: str) -> Json:
        """Give the method's keyword arguments, or raise ValueError worded for the model."""
        try:
            checked = self._arguments.model_validate_json(arguments)
        except ValidationError as invalid:
            problems = (
                f"{'.'.join(map(str, error['loc'])) or 'arguments'}: {error['msg']}"
                for error in invalid.errors()[:5]
            )
            raise ValueError("; ".join(one_line(problem, 160) for problem in problems)) from None
        return dict(zip(self._names, vars(checked).values(), strict=True))


def _field(parameter: inspect.Parameter, hint: Any) -> Any:
    alias = Field(alias=parameter.name)
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default, alias]
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[hint, alias], default
