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
    """The fields that it needs. Every row is held to them before the run."""

    @classmethod
    def read(cls, row: Mapping[str, Any]) -> Any:
        """Raises ValueError, naming the field, for a row that no reply could win."""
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
        """A broken row is no mistake of the model's."""
        info = {"error_type": kind, "error_message": one_line(str(error), 200), "no_answer": False}
        return Verdict(0, mask_sample=True, info=info)


def said(response: Response) -> str:
    """All that the model said, less its reasoning, with each message on lines of its own."""
    messages = (item for item in response.output if item["type"] == "message" and by_model(item))
    return "\n".join(text_of(message["content"]) for message in messages)


def strict_json(text: str) -> Any:
    """Raises ValueError, also for the NaN and Infinity that Python would let through."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def arguments_of(text: str) -> Any:
    """Some servers send nothing at all for a call that has no arguments."""
    return strict_json(text.strip() or "{}")


def offered(params: Any) -> list[str]:
    """The names of a row's tools, if all of them are functions."""
    tools = params.get("tools") if isinstance(params, Mapping) else None
    if not tools or not all(isinstance(t, Mapping) and t.get("type") == "function" for t in tools):
        return []
    return [str(tool.get("function", tool).get("name")) for tool in tools]


def check_offered(field: str, name: str, params: Any) -> None:
    """A row that lists no functions may describe them in its prompt, so it passes."""
    if (names := offered(params)) and name not in names:
        raise ValueError(
            f"{field}: the row does not offer the tool {name!r}. Add it to "
            f"responses_create_params.tools, or name one of {one_line(', '.join(names), 200)}"
        )
