"""What all plug-ins share: their options, and the check that a class has the methods it needs."""

import inspect
import traceback
from abc import ABC
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict

from perdure.core.errors import Fault, FaultKind, Permanent, Transient
from perdure.core.text import one_line
from perdure.core.tracebacks import describe
from perdure.core.types import Value

T = TypeVar("T")
MAY_CHANGE = "may change on resume"
"""A key annotated with this does not shape results, so a resumed run may give it another value."""
UNTIL_SCORED = "may change on a retry, until an episode has a score"
"""A key annotated with this shapes only the reward, and one mean must not mix two of its values."""


class Options(Value):
    """The keys that one part of a recipe accepts. Any other key is refused."""

    model_config = ConfigDict(extra="forbid")


class Plugin(ABC):
    """The base of all plug-ins. A subclass lists its recipe keys in a nested class `Options`."""

    Options: ClassVar[type[Any]] = Options
    options: Any
    """This holds the recipe's values for those keys."""


def returned(value: object, kind: type[T], method: str) -> T:
    """Check what a plug-in's method gave, so that its mistake is not taken for Perdure's."""
    if isinstance(value, kind):
        return value
    cause = f"{method}() gave {one_line(repr(value), 80)}, where {kind.__name__} was expected."
    raise Permanent(FaultKind.PLUGIN_ERROR, cause)


def plugin_fault(error: Exception) -> Fault | None:
    """Give the fault for an error that a user's plug-in raised, unless the journal is at fault."""
    method = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner, module = frame.f_locals.get("self"), frame.f_globals.get("__name__", "")
        if module.startswith("perdure.journal."):
            method = None
        elif isinstance(owner, Plugin) and not module.startswith("perdure."):
            method = method or f"{type(owner).__name__}.{frame.f_code.co_name}"
    return (
        Transient(FaultKind.PLUGIN_ERROR, f"{method}() raised {describe(error)}")
        if method
        else None
    )


def missing_member(plugin: type) -> str | None:
    """Describe the first required attribute or method that the class lacks or has got wrong."""
    for base in reversed(plugin.__mro__):
        for name, hint in inspect.get_annotations(base).items() if Plugin in base.__bases__ else ():
            if "ClassVar" in str(hint) and not hasattr(plugin, name):
                return f"the class attribute `{name}`"
        for name, wanted in vars(base).items():
            required = inspect.isfunction(wanted) and hasattr(wanted, "__isabstractmethod__")
            if required and not _can_stand_for(getattr(plugin, name), wanted):
                keyword = "async def" if inspect.iscoroutinefunction(wanted) else "def"
                parameters = ", ".join(inspect.signature(wanted).parameters)
                return f"the method `{keyword} {name}({parameters})`"
    return None


def _can_stand_for(given: Any, wanted: Callable[..., Any]) -> bool:
    if not callable(given) or getattr(given, "__isabstractmethod__", False):
        return False
    try:
        inspect.signature(given).bind(*inspect.signature(wanted).parameters)
    except TypeError:
        return False
    return inspect.iscoroutinefunction(given) == inspect.iscoroutinefunction(wanted)
