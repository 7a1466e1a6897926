"""Telling that an agent has given its answer, even if the call that says so has yet to run."""

from perdure.core.types import ToolCall
from perdure.integrations.harbor.mini_swe import SUBMIT
from perdure.integrations.osworld.backend import COMPUTER, DONE, FAIL
from perdure.journal.episode import Episode


def has_finished(episode: Episode) -> bool:
    return bool(episode.termination) or any(map(_hands_in, episode.pending))


def _hands_in(call: ToolCall) -> bool:
    if call.name == COMPUTER["name"]:
        return any(f'"{signal}"' in call.arguments for signal in (DONE, FAIL))
    return SUBMIT in call.arguments
