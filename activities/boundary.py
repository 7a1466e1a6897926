"""What passes to and from a plug-in is a copy, in the form in which the journal gives it back.

Otherwise an edit in place would reach the worker's cache and not the record, and an episode would
behave one way until a crash and another way after it.
"""

import json
from dataclasses import replace
from typing import Any

from perdure.core.errors import FaultKind, Permanent
from perdure.core.plugins import returned
from perdure.core.text import parse_json
from perdure.core.types import Json
from perdure.journal.episode import EpisodeState
from perdure.journal.record import AgentAction

_IN_EVERY_ROW = {
    "reward",
    "episode_id",
    "termination",
    "turns",
    "retries",
    "rebuilds",
    "restarts",
    "seconds",
}


def as_stored(value: Any, method: str = "It") -> Any:
    try:
        return parse_json(json.dumps(value))
    except (TypeError, ValueError, RecursionError) as error:
        cause = f"{method}() gave something that cannot be stored as JSON: {error}."
        raise Permanent(FaultKind.PLUGIN_ERROR, cause) from None


def copy_of(episode: EpisodeState) -> EpisodeState:
    said, agent, environment = episode.transcript, episode.agent, episode.environment
    texts = ("items", "observation", "prompt", "tools")
    copies: Json = {name: tuple(as_stored(part)) for name in texts if (part := getattr(said, name))}
    return replace(
        episode,
        transcript=replace(said, **copies),
        agent=replace(agent, state=as_stored(agent.state), counts=dict(agent.counts)),
        environment=replace(environment, state=as_stored(environment.state)),
    )


def checked_action(given: object, method: str) -> AgentAction:
    action = returned(given, AgentAction, method)
    if taken := sorted(_IN_EVERY_ROW.intersection(action.counts or ())):
        cause = f"{method}() gave a count named {taken[0]}, as a field of every row is. Rename it."
        raise Permanent(FaultKind.PLUGIN_ERROR, cause)
    items = [{"type": "message"} | item for item in action.items]
    fields = {"items": items, "prompt": action.prompt, "tools": action.tools, "state": action.state}
    return replace(action, **as_stored(fields, method))
