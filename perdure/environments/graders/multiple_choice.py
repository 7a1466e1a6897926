"""Did the model pick the right letter?"""

import re
from string import ascii_uppercase
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from perdure.core.text import one_line
from perdure.core.types import Response, Verdict
from perdure.environments.graders.choices import UNDECIDED, Options
from perdure.environments.graders.grader import Grader, said
from perdure.environments.graders.statements import after_colon, by_pattern, can_give, in_box


def _listed(given: Any) -> Any:
    if isinstance(given, list):
        return given
    return [given] if given else []


class _Template(BaseModel):
    output_regex: Annotated[list[re.Pattern[str]], BeforeValidator(_listed)] = []


class _Row(BaseModel):
    options: list[dict[str, str | None]] | None = None
    expected_answer: str = Field(min_length=1)
    grading_mode: Literal["strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon"] = (
        "strict_single_letter_boxed"
    )
    template_metadata: _Template | None = None

    @property
    def answer(self) -> str:
        return self.expected_answer.strip().upper()

    @property
    def patterns(self) -> list[re.Pattern[str]]:
        return self.template_metadata.output_regex if self.template_metadata else []

    @property
    def texts(self) -> dict[str, str]:
        texts = {
            letter.upper(): words.strip()
            for option in self.options or ()
            for letter, words in option.items()
            if words is not None and len(letter) == 1 and letter.isalpha()
        }
        if self.patterns and not self.options:
            return dict.fromkeys(ascii_uppercase, "")
        return texts

    @model_validator(mode="after")
    def _winnable(self) -> Self:
        if not (texts := self.texts):
            raise ValueError(
                "options: the row has none with a letter. "
                'List them as in [{"A": "iron"}, {"B": "tin"}]'
            )
        if self.answer not in texts:
            raise ValueError(
                f"expected_answer: {one_line(self.expected_answer, 40)!r} is none of the options. "
                f"Give the right one's letter, out of {', '.join(texts)}"
            )
        giving = (can_give(pattern, self.answer, texts[self.answer]) for pattern in self.patterns)
        if self.patterns and not any(giving):
            raise ValueError(
                f"template_metadata.output_regex: it cannot capture the answer {self.answer}. "
                "Put a group around the letter that takes every option, such as ([A-Z])"
            )
        return self


class MultipleChoice(Grader):
    Row = _Row

    def _grade(self, row: _Row, response: Response) -> Verdict:
        picked = _picked(row, said(response).strip())
        if picked == UNDECIDED:
            picked = None
        info = {"extracted_answer": picked, "no_answer": picked is None}
        return Verdict(float(picked == row.answer), info=info)


def _picked(row: _Row, text: str) -> str | None:
    # The right option goes first, so that its text is right even where another option repeats it.
    options = Options({row.answer: ""} | row.texts)
    for pattern in row.patterns:
        if letter := by_pattern(pattern, text, options):
            return letter
    if row.grading_mode == "lenient_answer_colon":
        return after_colon(text, options)
    return in_box(text, options, by_text=row.grading_mode == "lenient_boxed")
