"""Did the model pick the right letter?"""

import re
import unicodedata
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from perdure.environments.graders.grader import Grader, messages
from perdure.types import Response, Task, Verdict

_BOX = "\\boxed{"
_OTHER_SCRIPTS = str.maketrans("\u0623\u0628\u062c\u062f\u0985\u09ac\u09a1\u09a2", "ABCD" * 2)


class _Template(BaseModel):
    output_regex: Annotated[
        list[re.Pattern[str]],
        BeforeValidator(lambda v: v if isinstance(v, list) else [v] * bool(v)),
    ] = []


class _Row(BaseModel):
    options: list[dict[str, str | None]] | None = None
    expected_answer: str = Field(min_length=1)
    grading_mode: Literal["strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon"] = (
        "strict_single_letter_boxed"
    )
    template_metadata: _Template | None = None


class MultipleChoice(Grader):
    Row = _Row

    def verify(self, task: Task, response: Response) -> Verdict:
        row, text = self.read(task), "".join(messages(response)).strip()
        options = {
            letter.upper(): _plain(words)
            for option in row.options or ()
            for letter, words in option.items()
            if words is not None and len(letter) == 1 and letter.isalpha()
        }
        patterns = row.template_metadata.output_regex if row.template_metadata else ()
        found = (_by_pattern(pattern, text, options) for pattern in patterns)
        picked = next(filter(None, found), None) or _by_mode(row.grading_mode, text, options)
        right = picked == row.expected_answer.strip().upper()
        return Verdict(float(right), info={"extracted_answer": picked})


def _by_pattern(pattern: re.Pattern[str], text: str, options: dict[str, str]) -> str | None:
    """The last match counts, and a letter is taken at its word even if it is no option."""
    matches = list(re.finditer(pattern.pattern, text, re.IGNORECASE))
    said = matches[-1][min(pattern.groups, 1)] or "" if matches else ""
    said = unicodedata.normalize("NFKC", said).translate(_OTHER_SCRIPTS).strip().upper()
    if len(said) == 1 and said.isalpha():
        return said
    return _named(said, options) if matches else None


def _by_mode(mode: str, text: str, options: dict[str, str]) -> str | None:
    if mode == "lenient_answer_colon":
        if not (after := re.search(r"answer\s*:\s*(.+)", text, re.IGNORECASE)):
            return None
        said = _unwrapped(after[1]).strip()
        return said.upper() if said.upper() in options else _named(said, options)
    if (boxed := _last_box(text)) is None:
        return None
    said = _unwrapped(boxed.strip())
    lone = re.fullmatch("[^A-Za-z]*([A-Z])[^A-Za-z]*", said)
    if (letter := lone or re.match(r"\s*([A-Z])\s*[-:).]", said)) and letter[1] in options:
        return letter[1]
    quoted = [letter for letter, words in options.items() if words and words in _plain(boxed)]
    return quoted[0] if mode == "lenient_boxed" and len(quoted) == 1 else None


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition(_BOX)
    depth = 1
    for brace in re.finditer("[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()]
    return None


def _unwrapped(text: str) -> str:
    while text.startswith("\\text{") and text.endswith("}"):
        text = text.removeprefix("\\text{").removesuffix("}").strip()
    return text


def _named(said: str, options: dict[str, str]) -> str | None:
    return next((letter for letter, words in options.items() if words == _plain(said)), None)


def _plain(text: str) -> str:
    return " ".join(text.lower().split())
