"""What the graders share."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

from pydantic import BaseModel, ValidationError

from perdure.core.errors import invalid_field
from perdure.core.items import by_model, text_of
from perdure.core.text import one_line
from perdure.core.types import Response, Task, Verdict
from perdure.environments.environment import Environment


class Grader(Environment):
    Row: ClassVar[type[BaseModel]]
    """This model has the fields that the grader needs. Every row is checked before the run."""

    @classmethod
    def read(cls, row: Mapping[str, Any]) -> Any:
        """Parse a row. Raise ValueError, naming the field, if no reply could win it."""
        try:
            return cls.Row.model_validate({k: row[k] for k in cls.Row.model_fields if k in row})
        except ValidationError as invalid:
            raise ValueError(invalid_field(invalid)) from None

    def verify(self, task: Task, response: Response) -> Verdict:
        try:
            row = self.read(task)
        except ValueError as error:
            # Only a run that was stored before such rows were refused can hold one.
            return self._masked(error)
        return self._grade(row, response)

    def _grade(self, row: Any, response: Response) -> Verdict:
        raise NotImplementedError

    def _masked(self, error: Exception, kind: str = "row_error") -> Verdict:
        """Give a masked verdict, since a broken row is not the model's mistake."""
        info = {"error_type": kind, "error_message": one_line(str(error), 200), "no_answer": False}
        return Verdict(0, mask_sample=True, info=info)


def said(response: Response) -> str:
    """Give all the model's messages, each starting on a new line, without its reasoning."""
    messages = (item for item in response.output if item["type"] == "message" and by_model(item))
    return "\n".join(text_of(message["content"]) for message in messages)


def strict_json(text: str) -> Any:
    """Parse JSON or raise ValueError. Unlike json.loads, refuse NaN and Infinity."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def arguments_of(text: str) -> Any:
    """Parse a call's arguments. Some servers send an empty string when there are none."""
    return strict_json(text.strip() or "{}")


def offered(params: Any) -> list[str]:
    """Give the names of a row's tools, or [] unless all of them are functions."""
    tools = params.get("tools") if isinstance(params, Mapping) else None
    if not tools or not all(isinstance(t, Mapping) and t.get("type") == "function" for t in tools):
        return []
    return [str(tool.get("function", tool).get("name")) for tool in tools]


def check_offered(field: str, name: str, params: Any) -> None:
    """Raise ValueError if the row lists functions but not this one. A prompt may list them."""
    if (names := offered(params)) and name not in names:
        raise ValueError(
            f"{field}: the row does not offer the tool {name!r}. Add it to "
            f"responses_create_params.tools, or name one of {one_line(', '.join(names), 200)}"
        )
