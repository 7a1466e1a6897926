"""One structured logger. It writes through `logging`, so a host program decides what is shown."""

import logging

import structlog
from cachetools import TTLCache
from structlog.typing import EventDict

from perdure.core.text import printable, redact

_said: TTLCache[str, bool] = TTLCache(100, ttl=10)


def said_lately(topic: str) -> bool:
    """Say whether the topic came up lately, so that an outage is not logged for each episode."""
    lately = topic in _said
    _said.setdefault(topic, True)
    return lately


def _render(_logger: object, _level: str, fields: EventDict) -> str:
    event = fields.pop("event")
    first = {key: fields.pop(key) for key in ("run", "episode", "step") if key in fields}
    # Keys are cut before quoting, which could respell one.
    pairs = (f"{key}={_quoted(redact(str(value)))}" for key, value in {**first, **fields}.items())
    return printable(" ".join([redact(event), *pairs]))


def _quoted(value: str) -> str:
    return value if value.split() == [value] else repr(value)


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("perdure"),
    wrapper_class=structlog.stdlib.BoundLogger,
    processors=[structlog.stdlib.filter_by_level, structlog.contextvars.merge_contextvars, _render],
    cache_logger_on_first_use=True,
)
