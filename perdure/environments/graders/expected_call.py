"""Did the model make the tool calls that the row expects, or speak when it should?"""

import json
import math
from collections import Counter
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, Json, field_validator, model_validator

from perdure.core.types import Response, Verdict
from perdure.environments.graders.grader import Grader, arguments_of, check_offered, offered, said
from perdure.models.text_calls import text_call


class _Call(BaseModel):
    type: Literal["function_call"]
    name: str
    arguments: Json[Any]

    @field_validator("arguments")
    @classmethod
    def _possible(cls, arguments: Any) -> Any:
        with suppress(ValueError):
            if json.dumps(arguments, allow_nan=False).startswith("{"):
                return arguments
        raise ValueError("no call can have these. Write a JSON object, without NaN or Infinity")


class _Batch(BaseModel):
    type: Literal["function_call_batch"]
    calls: list[_Call] = Field(min_length=1)


class _Message(BaseModel):
    type: Literal["message"]


class _Row(BaseModel):
    expected_action: Annotated[_Call | _Batch | _Message, Field(discriminator="type")]
    responses_create_params: Any = None

    @property
    def calls(self) -> list[_Call]:
        if isinstance(action := self.expected_action, _Message):
            return []
        return action.calls if isinstance(action, _Batch) else [action]

    @model_validator(mode="after")
    def _winnable(self) -> Self:
        for call in self.calls:
            check_offered("expected_action", call.name, self.responses_create_params)
        return self


class ExpectedCall(Grader):
    Row = _Row
    exact_words: int = Field(4, ge=1)
    """An expected text of up to this many words is a name, in which every word matters."""
    word_overlap: float = Field(0.1, ge=0, le=0.5)
    """Longer texts match if their shared words are this share of all words (0.5 if equal)."""
    float_tolerance: float = Field(1e-6, ge=0, allow_inf_nan=False)
    extra_calls: Literal["none", "other_tools", "any"] = "other_tools"
    """With `any`, a model wins by trying a tool with every argument that it can think of."""

    def _grade(self, row: _Row, response: Response) -> Verdict:
        names = [call.name for call in response.tool_calls]
        made = []
        for call in response.tool_calls:
            with suppress(ValueError):
                made.append((call.name, arguments_of(call.arguments)))
        text = said(response)
        spoke = (
            bool(text.strip())
            and not names
            and not text_call(text, offered(row.responses_create_params))
        )
        if row.calls:
            fits = [
                {n for n, call in enumerate(made) if self._fits(wanted, *call)}
                for wanted in row.calls
            ]
            right = _each_gets_its_own(fits) and not self._too_many(row.calls, names)
        else:
            right = spoke
        return Verdict(float(right), info={"no_answer": not made and not spoke})

    def _too_many(self, wanted: list[_Call], names: list[str]) -> bool:
        if self.extra_calls == "other_tools":
            names = [name for name in names if any(name == call.name for call in wanted)]
        return self.extra_calls != "any" and len(names) > len(wanted)

    def _fits(self, wanted: _Call, name: str, arguments: Any) -> bool:
        return name == wanted.name and self._alike(wanted.arguments, arguments)

    def _alike(self, wanted: Any, given: Any) -> bool:
        match wanted, given:
            case (bool(), _) | (_, bool()):
                return wanted is given
            case int() | float(), int() | float():
                return self._near(wanted, given)
            case dict(), dict():
                same_keys = wanted.keys() == given.keys()
                return same_keys and all(self._alike(wanted[key], given[key]) for key in wanted)
            case list(), list():
                return len(wanted) == len(given) and all(map(self._alike, wanted, given))
            case str(), str() if len(wanted.split()) > 1 and len(given.split()) > 1:
                return self._says_the_same(wanted.lower().split(), given.lower().split())
        return bool(wanted == given)

    def _near(self, wanted: float, given: float) -> bool:
        if wanted == given or given in (math.inf, -math.inf):
            return wanted == given
        if isinstance(wanted, int) and isinstance(given, int):
            return False
        room = self.float_tolerance
        if 0 < abs(wanted) <= room:
            # Otherwise 0 would pass for a learning rate of 1e-7.
            room *= abs(wanted)
        # A whole number in JSON may be too large for a float.
        return abs(Fraction(wanted) - Fraction(given)) < room

    def _says_the_same(self, wanted: list[str], given: list[str]) -> bool:
        if len(wanted) <= self.exact_words:
            return [w.rstrip(".,!?") for w in wanted] == [w.rstrip(".,!?") for w in given]
        shared = Counter(wanted) & Counter(given)
        return shared.total() / (len(wanted) + len(given)) >= self.word_overlap


def _each_gets_its_own(fits: list[set[int]]) -> bool:
    """Say whether each expected call can be paired with a different call that fits it."""
    owners: dict[int, int] = {}

    def place(wanted: int, tried: set[int]) -> bool:
        while untried := fits[wanted] - tried:
            tried.add(call := min(untried))
            if call not in owners or place(owners[call], tried):
                owners[call] = wanted
                return True
        return False

    return all(place(wanted, set()) for wanted in range(len(fits)))
