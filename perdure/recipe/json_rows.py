"""Reading rows from a file or an iterable, one at a time, each with where it was found."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from perdure.core.errors import BadInput
from perdure.core.files import check_decoded, open_text
from perdure.core.text import check_brackets, one_line, parse_json, storable, too_deep
from perdure.recipe.dataset import DatasetFormat, TaskSource

MAX_ROW = 32 * 1024 * 1024
_BLOCK = 256 * 1024
_TOO_BIG = "it is over 32 MiB, the limit for one row"
# Joined files leave byte-order marks in the middle, and DOS tools a Ctrl-Z at the end.
_SPACE = re.compile(r"[\s,\ufeff\x1a]*")


def read_rows(source: TaskSource) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        with open_text(Path(source), "dataset") as file:
            yield from _Scanner(file, Path(source)).rows()
        return
    if isinstance(source, Mapping):
        raise BadInput("The tasks are one mapping. Give a list of rows, or a file's path.")
    for number, row in enumerate(source):
        try:
            text = json.dumps(dict(row) if isinstance(row, Mapping) else row)
            if len(text) > MAX_ROW:
                raise ValueError(_TOO_BIG)
            yield f"Task {number}", parse_json(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise BadInput(f"Task {number} cannot be stored as JSON: {error}.") from None


class JsonFormat(DatasetFormat):
    def rows(self, path: Path) -> Iterator[tuple[str, Any]]:
        return read_rows(path)


class _Scanner:
    """Finds JSON values in a stream: one a line, spread over lines, or inside one array."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file, self.path = file, path
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def rows(self) -> Iterator[tuple[str, Any]]:
        in_array = self._peek() == "["
        self._move(self.at + in_array)
        while next_up := self._peek():
            if in_array and next_up == "]":
                in_array = False
                self._move(self.at + 1)
            else:
                yield f"{self.path}, line {self.line}", self._value()
        if in_array:
            raise self._broken("the array is never closed. Was the file cut short?")

    def _peek(self) -> str:
        """Skip to the next value and give its first character, or "" at the end."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decode(self.text, self.at)
                source = self.text[self.at : end]
                check_decoded(source, self.path, self.line)
                if len(source) > MAX_ROW:
                    raise ValueError(_TOO_BIG)
                value = storable(value, source)
                self._move(end)
                return value
            except json.JSONDecodeError as error:
                # Reading on can only help if the fault is in the last, unfinished line.
                cut_off = "\n" not in self.text[error.pos :]
                if cut_off and len(self.text) - self.at > MAX_ROW:
                    raise self._broken(f"{_TOO_BIG}.") from None
                if not (cut_off and self._read_more()):
                    raise self._not_json(error) from None
            except RecursionError:
                raise self._broken(f"{too_deep()}.") from None
            except ValueError as error:
                raise self._broken(f"{error}.") from None

    def _read_more(self) -> bool:
        rest = self.text[self.at :]
        if more := self.file.read(max(_BLOCK, min(len(rest), MAX_ROW // 4))):
            self.text, self.at = rest + more, 0
            try:
                check_brackets(self.text)
            except ValueError as error:
                raise self._broken(f"{error}.") from None
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _not_json(self, error: json.JSONDecodeError) -> BadInput:
        later = self.text.count("\n", self.at, error.pos)
        place = f"line {self.line + later}" if later else f"character {error.pos - self.at + 1}"
        start = one_line(self.text[self.at : self.at + 200].partition("\n")[0], 60)
        return self._broken(
            f"this row is not valid JSON ({error.msg.removesuffix(' at')}, at {place}). "
            f"Mend or remove it. It begins: {start}"
        )

    def _broken(self, problem: str) -> BadInput:
        return BadInput(f"{self.path}, line {self.line}: {problem}")
