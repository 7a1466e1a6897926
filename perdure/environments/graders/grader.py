"""What the graders share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ValidationError

from perdure.environments.python import Environment
from perdure.items import text_of
from perdure.types import Response


class Grader(Environment):
    Row: ClassVar[type[BaseModel]]
    """The fields that it needs. Every row is held to them before the run."""

    @classmethod
    def read(cls, row: Mapping[str, Any]) -> Any:
        """Raises ValueError, naming the field."""
        try:
            return cls.Row.model_validate({k: row[k] for k in cls.Row.model_fields if k in row})
        except ValidationError as invalid:
            error = invalid.errors()[0]
            raise ValueError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}") from None


def messages(response: Response) -> list[str]:
    """All that the model said, less its reasoning."""
    return [text_of(item["content"]) for item in response.output if item["type"] == "message"]
