import math

import pytest

import perdure
from perdure.testing import calls, play, says
from tests.support.tasks import task

READS = []


def test_a_script_plays_an_episode_through_its_tools_and_verifier():
    outcome = play("counter", task(2), [calls("increment_counter", count=2), says("Two.")])

    assert (outcome.reward, outcome.termination, outcome.response.text) == (1, "completed", "Two.")


def test_a_script_that_runs_out_fails_the_test_and_not_the_episode():
    with pytest.raises(AssertionError, match="its script gave None"):
        play("counter", task(2), [calls("increment_counter", count=2)])


def test_a_function_sees_each_request():
    outcome = play("counter", task(2), lambda body: says(body["messages"][0]["content"]))

    assert outcome.response.text == "# add 2"


class Backend(perdure.EnvironmentBackend):
    async def seed(self, session):
        return self._as_told(session, "seed", perdure.SeedResult(None, {}))

    async def call(self, session, call):
        return perdure.ToolResult("", {})

    async def verify(self, session, response):
        return self._as_told(session, "verify", 1)

    def _as_told(self, session, method, usual):
        if isinstance(given := session.task.get(method, usual), str):
            raise {"file": FileNotFoundError("x"), "wait": perdure.Unavailable("Busy.")}[given]
        return given


@pytest.mark.parametrize(
    ("row", "kind", "cause"),
    [
        ({"seed": "file"}, "plugin_error", "Backend.seed() raised FileNotFoundError: x"),
        ({"seed": None}, "plugin_error", "seed() gave None, where a SeedResult was expected."),
        ({"verify": math.inf}, "verifier_error", "verify() gave the reward inf."),
    ],
)
def test_a_mistake_in_a_plugin_fails_its_episode_by_name(row, kind, cause):
    outcome = play(Backend, task(1) | row, [says("")])

    assert outcome.kind == kind and outcome.cause.startswith(cause)


def test_a_step_that_would_wait_for_ever_is_reported():
    with pytest.raises(perdure.PerdureError, match="seed step would wait for ever: Busy."):
        play(Backend, task(1) | {"seed": "wait"})


class Agent(perdure.StepAgent):
    """It never stops, and its first two readings fail."""

    def read(self, episode, items, reply):
        READS.append(episode.transcript.unread.reply.raw["choices"][0]["message"]["content"])
        if len(READS) < 3:
            raise RuntimeError("not yet")
        return perdure.AgentAction(items)


def test_a_reply_is_stored_before_an_agent_reads_it_and_never_asked_for_again():
    READS.clear()
    recipe = {"environment": "counter", "agent": {"type": Agent, "max_turns": 2}}

    outcome = play(recipe, task(1), [says("one"), says("two")])

    assert READS == ["one", "one", "one", "two"]
    assert (outcome.termination, outcome.row["perdure"]["retries"]) == ("max_turns", 2)


class Squatter(perdure.StepAgent):
    def read(self, episode, items, reply):
        state = {"detached": True, "counts": {"turns": 9}, "response": {}, "exit_status": 3}
        return perdure.AgentAction(items, termination="completed", state=state)


def test_no_key_of_an_agents_state_steers_the_episode():
    outcome = play({"environment": "counter", "agent": Squatter}, task(1), [says("Mine.")])

    assert (outcome.response.text, outcome.row["perdure"]["turns"]) == ("Mine.", 1)
    assert "exit_status" not in outcome.row["perdure"]
