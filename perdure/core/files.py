"""Opening text as people save it, and replacing a file without ever leaving half of one."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from perdure.core.errors import BadInput

MAX_CHARACTERS = 1024 * 1024
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def open_text(path: Path, what: str) -> Iterator[IO[str]]:
    """Read UTF-8, UTF-16 or UTF-32, with any line ends, gzipped or not."""
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            encoding = json.detect_encoding(raw.peek(4)[:4])
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape")
    except FileNotFoundError:
        raise BadInput(f"The {what} {path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise BadInput(f"The {what} {path} is a folder. Name a file in it.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise BadInput(f"The {what} {path} cannot be read: {error}.") from None


def read_text(path: Path, what: str) -> str:
    with open_text(path, what) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{path} is over 1 MiB, the limit for a {what}. Is it the right file?")
    check_decoded(text, path)
    return text


def check_decoded(text: str, path: Path, first_line: int = 1) -> None:
    """Refuse text from `open_text` that was in a legacy encoding: guessing would change it."""
    if not text.isascii() and (found := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, found.start())
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")


def check_can_be_folder(path: Path) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise BadInput(f"The output folder cannot be made: {nearest} is a file. Choose another.")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """For a file with one writer: readers see the old content or all of the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
