"""Describing an exception from a user's code in one line."""

import traceback
from pathlib import Path

from perdure.core.text import redact, shorten

_PACKAGE = Path(__file__).parents[1]


def describe(error: BaseException) -> str:
    """Give the exception, and the last line of the user's file that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<")
        and "importlib" not in frame.filename
        and not Path(frame.filename).is_relative_to(_PACKAGE)
    ]
    last = next((frame for frame in reversed(frames) if frame.filename == frames[0].filename), None)
    place = f" ({Path(last.filename).name}, line {last.lineno})" if last else ""
    return shorten(redact(f"{type(error).__name__}: {error}"), 1500) + place
