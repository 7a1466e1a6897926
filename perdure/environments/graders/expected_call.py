"""Did the model make the tool calls that the row expects, or speak when it should?"""

import json
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, Json

from perdure.environments.graders.grader import Grader, messages
from perdure.types import Response, Task, ToolCall


class _Call(BaseModel):
    type: Literal["function_call"]
    name: str
    arguments: Json[Any]


class _Batch(BaseModel):
    type: Literal["function_call_batch"]
    calls: list[_Call] = Field(min_length=1)


class _Message(BaseModel):
    type: Literal["message"]


class _Row(BaseModel):
    expected_action: Annotated[_Call | _Batch | _Message, Field(discriminator="type")]


class ExpectedCall(Grader):
    Row = _Row
    word_overlap: float = Field(0.1, ge=0, le=0.5)
    """Shared words over the words of both texts, which makes 0.5 for equal ones."""
    float_tolerance: float = Field(1e-6, ge=0)

    def verify(self, task: Task, response: Response) -> float:
        expected, made = self.read(task).expected_action, response.tool_calls
        if isinstance(expected, _Message):
            return float(bool(messages(response)) and not made)
        wanted = expected.calls if isinstance(expected, _Batch) else [expected]
        fits = [{n for n, call in enumerate(made) if self._fits(w, call)} for w in wanted]
        return float(_each_gets_its_own(fits))

    def _fits(self, wanted: _Call, call: ToolCall) -> bool:
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            return False
        return call.name == wanted.name and self._alike(wanted.arguments, arguments)

    def _alike(self, wanted: Any, given: Any) -> bool:
        match wanted:
            case _ if not isinstance(given, type(wanted)):
                return False
            case dict():
                same_keys = wanted.keys() == given.keys()
                return same_keys and all(self._alike(wanted[key], given[key]) for key in wanted)
            case list():
                return len(wanted) == len(given) and all(map(self._alike, wanted, given))
            case float():
                return bool(abs(wanted - given) < self.float_tolerance)
            case str() if len(wanted.split()) > 1 and len(given.split()) > 1:
                ours, theirs = Counter(wanted.lower().split()), Counter(given.lower().split())
                return (ours & theirs).total() / (ours + theirs).total() >= self.word_overlap
        return bool(wanted == given)


def _each_gets_its_own(fits: list[set[int]]) -> bool:
    """A call may fit several expectations, so one that is taken may have to be passed along."""
    owners: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        while untried := fits[wanted] - tried:
            tried.add(call := min(untried))
            if call not in owners or place(owners[call], tried):
                owners[call] = wanted
                return True
        return False

    return all(place(wanted, set()) for wanted in range(len(fits)))
