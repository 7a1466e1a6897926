"""The little that Temporal is told about an episode."""

import re
from collections import Counter

from perdure.activities.causes import without_cause
from perdure.core.items import reasoning_of, text_of
from perdure.core.text import count, one_line, redact
from perdure.core.types import Json
from perdure.journal.episode import Episode
from perdure.journal.record import Record
from perdure.workflows.messages import Progress

# The UI reads labels as Markdown, so a tool's name goes in one only if it has this form.
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9-]{0,40}(_[A-Za-z0-9-]{1,40}){0,8}")
# An agent's server may give any words as its reason for ending.
_ENDING = re.compile(r"[a-z]{1,16}(_[a-z]{1,16}){0,4}")
_NOUNS = {
    "message": "message",
    "reasoning": "thought",
    "function_call": "tool call",
    "function_call_output": "tool result",
}


def progress_of(episode: Episode) -> Progress:
    return Progress(
        preview=_tally(episode.last) if episode.last else "",
        due=episode.due,
        next_tool=_next_tool(episode),
        position=episode.position,
        digest=episode.digest,
        round=episode.round,
        turns=episode.turns,
        seconds=round(episode.seconds, 3),
        agent_seconds=round(episode.agent_seconds, 3),
        termination=episode.termination and _ending(episode.termination),
        reward=episode.verdict.reward if episode.verdict else None,
        masked=bool(episode.verdict and episode.verdict.mask_sample),
        failure=without_cause(episode.failure),
        lost=episode.lost.step if episode.lost else None,
        host=episode.host,
        agent_limit=episode.agent_limit,
        agent_hosts=episode.agent_hosts,
    )


def excerpt(record: Record) -> str:
    """For the worker's own log. It quotes the step, so it must never reach Temporal."""
    said = " | ".join(redact(_words(item)[:1000]) for item in record.observation + record.items)
    return one_line((record.lost and record.lost.cause) or record.left_open or said, 160)


def _tally(record: Record) -> str:
    if record.lost:
        return f"state lost, {record.lost.kind}"
    if record.left_open:
        return "may be left open"
    items = record.observation + record.items
    nouns = Counter(_NOUNS.get(item["type"], "other item") for item in items)
    return ", ".join(count(number, noun) for noun, number in nouns.items())


def _next_tool(episode: Episode) -> str | None:
    if not episode.pending:
        return None
    name = episode.pending[0].name
    # The oracle's call and a stepwise environment's are named by Perdure itself.
    ours = episode.stepwise or not (episode.turns or episode.detached)
    offered = any(tool.get("name") == name for tool in episode.tools or ())
    return _plain(name) if ours or offered else "not on offer"


def _ending(termination: str) -> str:
    return termination if _ENDING.fullmatch(termination) else "other"


def _words(item: Json) -> str:
    if item["type"] == "function_call":
        return f"{item['name'][:200]}({item['arguments'][:1000]})"
    return text_of(item.get("output")) or reasoning_of(item)


def _plain(word: str) -> str:
    if _PLAIN.fullmatch(word):
        return word
    return re.sub(r"[^A-Za-z0-9]+", "-", word[:60]).strip("-") or "unnamed"
