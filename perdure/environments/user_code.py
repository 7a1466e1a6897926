"""Calling a user's method, and converting what it returns or raises."""

import asyncio
import base64
import contextvars
import inspect
import json
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.core.errors import FaultKind, Permanent
from perdure.core.text import one_line, well_formed
from perdure.core.tracebacks import describe
from perdure.core.types import EpisodeId, Image, Json
from perdure.environments import threads
from perdure.environments.backend import Content

MAX_OBSERVATION = 64 * 1024 * 1024
_in_threads: dict[Future[Any], tuple[EpisodeId, str]] = {}


async def invoke(
    episode: EpisodeId, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    call = partial(method, *args, **kwargs)
    try:
        if inspect.iscoroutinefunction(method):
            return await call()
        result = await _in_thread(call, (episode, getattr(method, "__name__", "a method")))
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        raise RuntimeError(f"it called exit({error.code!r})") from error


def still_running(episode: EpisodeId) -> list[str]:
    """Name the episode's methods that outlived their step, since a thread cannot be stopped."""
    waiting = [label for future, label in _in_threads.copy().items() if not future.done()]
    return [name for owner, name in waiting if owner == episode]


async def _in_thread(function: Callable[[], Any], label: tuple[EpisodeId, str]) -> Any:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    _in_threads[future] = label
    future.add_done_callback(_in_threads.pop)

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            # Any other kind would hang the waiter or stop the worker.
            plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if plain else RuntimeError(describe(error)))

    threads.start(label[0], partial(contextvars.copy_context().run, work))
    try:
        return await asyncio.wrap_future(future)
    except TimeoutError as copy:
        # asyncio passes on a copy of this one, which has lost the line that raised it.
        raise future.exception() or copy from None


def as_content(value: Any, method: str) -> Content:
    """Convert a returned value: text stays text, images become parts, and the rest becomes JSON."""
    pieces = value if isinstance(value, list | tuple) else [value]
    try:
        if any(isinstance(piece, Image) for piece in pieces):
            parts = [_part(piece) for piece in pieces]
            _check_size(sum(len(text) for part in parts for text in part.values()))
            return parts
        _check_size(len(text := _text(value)))
        return text
    except (TypeError, ValueError, RecursionError) as error:
        raise Permanent(
            FaultKind.ENVIRONMENT_ERROR,
            f"What {method}() returned cannot be stored: {one_line(str(error), 200)}. "
            "Return text, JSON values or perdure.Image.",
        ) from None


def _check_size(size: int) -> None:
    if size > MAX_OBSERVATION:
        raise ValueError("it is over 64 MiB, the limit")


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
