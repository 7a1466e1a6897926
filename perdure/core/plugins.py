"""What all plug-ins share: their options, and the check that a class has the methods it needs."""

import inspect
from abc import ABC
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import ConfigDict

from perdure.core.types import Value

MAY_CHANGE = "may change on resume"
"""A key annotated with this does not shape results, so a resumed run may give it another value."""


class Options(Value):
    """The keys that one part of a recipe accepts. Any other key is refused."""

    model_config = ConfigDict(extra="forbid")


class Plugin(ABC):
    """The base of each seam. A subclass lists its recipe keys in a nested class `Options`."""

    Options: ClassVar[type[Any]] = Options
    options: Any
    """The recipe's values for those keys."""


def missing_method(plugin: type) -> str | None:
    """Give the signature of the first required method that the class lacks or has got wrong."""
    for base in reversed(plugin.__mro__):
        for name, wanted in vars(base).items():
            required = inspect.isfunction(wanted) and hasattr(wanted, "__isabstractmethod__")
            if required and not _can_stand_for(getattr(plugin, name), wanted):
                keyword = "async def" if inspect.iscoroutinefunction(wanted) else "def"
                return f"{keyword} {name}({', '.join(inspect.signature(wanted).parameters)})"
    return None


def _can_stand_for(given: Any, wanted: Callable[..., Any]) -> bool:
    if not callable(given) or getattr(given, "__isabstractmethod__", False):
        return False
    try:
        inspect.signature(given).bind(*inspect.signature(wanted).parameters)
    except TypeError:
        return False
    return inspect.iscoroutinefunction(given) == inspect.iscoroutinefunction(wanted)
