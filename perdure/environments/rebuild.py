"""Restoring lost resources: seed again, replay the recorded calls and compare what they give."""

from dataclasses import replace

from perdure.environments.resources import Resources, Session
from perdure.errors import Fault, Permanent
from perdure.items import user_message
from perdure.journal.episode import Record
from perdure.types import Json, ToolCall


async def rebuild(resources: Resources, session: Session, records: list[Record]) -> Json:
    """The state that the recorded steps produce, in a new session."""
    seen = await resources.seed(replace(session, state={}))
    try:
        first = next(record for record in records if record.step == "seed")
        if first.observation != ((user_message(seen.content),) if seen.content else ()):
            raise _diverged("the seed")
        pending: list[ToolCall] = []
        for position, record in enumerate(records):
            pending += record.calls
            if record.step == "tool" and record.items:
                call, step = pending.pop(0), replace(session, position=position, state=seen.state)
                seen = await resources.call(step, call)
                if seen.content != record.items[0]["output"]:
                    raise _diverged(f"{call.name}, at step {position},")
    except Fault:
        # No record will know of this session, so nobody else can close it.
        await resources.close(replace(session, state=seen.state))
        raise
    return seen.state


def _diverged(what: str) -> Permanent:
    return Permanent(
        "session_lost",
        f"The environment was closed, and on replay {what} did not give what it gave before.",
    )
