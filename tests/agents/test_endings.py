"""What the agents that do not simply stop make of a reply that is not whole."""

import pytest

from perdure.core.types import EpisodeId
from perdure.journal.episode import AgentState, EpisodeState
from tests.support import plugins
from tests.support.model import calls, says
from tests.support.plugins import chat

CUT_CALL = calls(("bash", {"command": "rm -rf /"}), finish="length")


def move(agent, body):
    answer = chat.decode(body, "1")
    return agent.read(
        EpisodeState(EpisodeId("run", 0, 0), agent=AgentState({"errors": 0})),
        answer.items,
        answer.reply,
    )


@pytest.mark.parametrize(
    ("body", "steps", "ending"),
    [
        (says("half", "length"), 1, None),
        (CUT_CALL, 0, "max_output_tokens"),
        (says("", "content_filter"), 0, "content_filter"),
    ],
)
def test_a_gymnasium_server_is_sent_no_half_call_or_filtered_reply(body, steps, ending):
    made = move(plugins.agent().for_stepwise(), body)

    assert (len(made.calls), made.termination) == (steps, ending)


@pytest.mark.parametrize(
    ("body", "ending"), [(CUT_CALL, None), (says(None, refusal="No."), "refusal")]
)
def test_mini_swe_runs_no_half_command(body, ending):
    made = move(plugins.agent(type="mini-swe"), body)

    assert (made.calls, made.termination) == ((), ending)
