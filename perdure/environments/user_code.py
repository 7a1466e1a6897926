"""Calling a user's method, and turning what it returns or raises into our terms."""

import asyncio
import base64
import contextvars
import inspect
import json
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.environments.resources import Content
from perdure.text import redact, shorten, well_formed
from perdure.types import Image, Json


async def invoke(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        if inspect.iscoroutinefunction(method):
            return await method(*args, **kwargs)
        result = await _in_thread(lambda: method(*args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


async def _in_thread(function: Callable[[], Any]) -> Any:
    """A thread of its own, and a daemon: a method that hangs blocks no pool and no exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            # A future refuses StopIteration, and its waiter would hang.
            refused = isinstance(error, StopIteration)
            future.set_exception(RuntimeError(describe(error)) if refused else error)
        except BaseException as error:
            future.set_exception(RuntimeError(describe(error)))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return await asyncio.wrap_future(future)


def describe(error: BaseException) -> str:
    """The exception, and the last line of the user's code that it passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename[0] != "<"]
    ours = Path(__file__).parent
    theirs = [frame for frame in frames if Path(frame.filename).parent != ours]
    theirs = [frame for frame in theirs if "importlib" not in frame.filename]
    last = next((f for f in reversed(theirs) if f.filename == theirs[0].filename), None)
    place = f" ({Path(last.filename).name}, line {last.lineno})" if last else ""
    return shorten(redact(f"{type(error).__name__}: {error}"), 1500) + place


def as_content(value: Any) -> Content:
    """Text stays as it is, images become parts, and anything else becomes JSON."""
    pieces = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(piece, Image) for piece in pieces):
        return [_part(piece) for piece in pieces]
    return _text(value)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        try:
            value = json.dumps(value, ensure_ascii=False, default=to_jsonable_python)
        except TypeError:
            value = json.dumps(to_jsonable_python(value), ensure_ascii=False)
    return well_formed(value)


def _part(piece: Any) -> Json:
    if not isinstance(piece, Image):
        return {"type": "input_text", "text": _text(piece)}
    url = f"data:{piece.media_type};base64,{base64.b64encode(piece.data).decode()}"
    return {"type": "input_image", "image_url": url, "detail": "auto"}
