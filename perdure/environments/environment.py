"""The base class that a user extends to write an environment."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from perdure.core.types import Response, Task, Verdict

F = TypeVar("F", bound=Callable[..., Any])
TOOL_MARK = "__perdure_tool__"


def tool(method: F) -> F:
    """Offer a method to the model. Its signature is the schema, its docstring the description."""
    setattr(method, TOOL_MARK, True)
    return method


class Environment(BaseModel):
    """A pydantic model whose fields are the episode's durable state.

    Each step recreates the object from its fields and saves them afterwards, so nothing else on
    `self` lasts, and effects outside them happen at least once. Any method may be `async def`.
    """

    model_config = ConfigDict(
        ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
    )
    __slots__ = ("_episode_id", "_labelled")

    @property
    def episode_id(self) -> str:
        """This id is the same for every step and attempt. Name outside resources after it."""
        object.__setattr__(self, "_labelled", True)
        return str(object.__getattribute__(self, "_episode_id"))

    def seed(self, task: Task) -> Any:
        """Set the fields from the task. Whatever this returns reaches the model as a message."""

    def verify(
        self, task: Task, response: Response
    ) -> float | Verdict | Awaitable[float | Verdict]:
        """Give the episode's reward."""
        raise NotImplementedError

    def close(self) -> Awaitable[None] | None:
        """Release whatever lives outside the fields. This runs even after a failed seed."""
        return None
