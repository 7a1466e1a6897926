"""Errors, each named for what its catcher may do next."""

from collections.abc import Iterable
from difflib import get_close_matches

LOST = "session_lost"
"""The kind of fault in which an environment's state is gone, through no fault of the step."""


class PerdureError(Exception):
    """Something that a person can mend. The message says what, where and how."""


class BadInput(PerdureError):
    """A recipe, dataset, environment or setting is wrong. Nothing was started."""


class Unreachable(BadInput):
    """A server that the work needs is not there. It may be starting."""


class ToolError(Exception):
    """Raise this in a tool when the model made a mistake: it sees the message and goes on."""


class Fault(PerdureError):
    """A step could not be done, through no choice of the agent's. It is never a reward."""

    said = ""
    """A server's own words, if they are what the fault is."""
    logs: bytes | None = None
    """An archive of files that explain it, to keep with the episode."""

    def __init__(self, kind: str, cause: str, *, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.kind = kind
        self.retry_after = retry_after


class Transient(Fault):
    """Trying again may help, and uses up one of the step's tries."""


class NotSent(Transient):
    """The environment's session can no longer be vouched for, so nothing was sent to it."""


class Exhausted(Fault):
    """No further try may be made unasked. The episode fails, though a retry may well succeed."""


class Unavailable(Fault):
    """Something the step needs is away or busy. Waiting for it uses up no try."""


class Permanent(Fault):
    """Trying again cannot help, so the episode fails."""


class DamagedJournal(Permanent):
    """A stored record is missing, or is not what was written."""

    KIND = "journal_damaged"

    def __init__(self, cause: str) -> None:
        super().__init__(self.KIND, cause)


class MissingRecord(DamagedJournal):
    """Temporal knows of a record that this journal lacks."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest of `choices`, or all of them when none is near."""
    known = sorted(choices)
    if near := get_close_matches(word, known, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."
