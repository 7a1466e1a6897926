"""Opening text as people save it, and replacing a file without ever leaving half of one."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from perdure.core.errors import BadInput

MAX_CHARACTERS = 1024 * 1024


@contextmanager
def open_text(path: Path, what: str) -> Iterator[IO[str]]:
    """Read UTF-8, UTF-16 or UTF-32, with any line ends, gzipped or not."""
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            yield io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
    except FileNotFoundError:
        raise BadInput(f"The {what} {path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise BadInput(f"The {what} {path} is a folder. Name a file in it.") from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise BadInput(f"{path} is not UTF-8 text, near {near!r}. Save it as UTF-8.") from None
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise BadInput(f"The {what} {path} cannot be read: {error}.") from None


def read_text(path: Path, what: str) -> str:
    with open_text(path, what) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{path} is over 1 MiB, the limit for a {what}. Is it the right file?")
    return text


def check_can_be_folder(path: Path) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise BadInput(f"The output folder cannot be made: {nearest} is a file. Choose another.")


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Replace a file that has one writer, so that readers see the old content or all the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
