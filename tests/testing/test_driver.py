import math
from typing import Annotated

import pytest
from pydantic import AfterValidator

import perdure
from perdure.models import server
from perdure.models.access import headers_for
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
        ({"seed": None}, "plugin_error", "seed() gave None, where SeedResult was expected."),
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


class InPlace(perdure.EnvironmentBackend):
    """It edits its state in place, and fails once after doing so."""

    async def seed(self, session):
        return perdure.SeedResult(None, {"calls": []})

    async def call(self, session, call):
        session.state["calls"].append((1, 2))
        if not session.maybe_repeat:
            raise perdure.Transient("Not yet.")
        return perdure.ToolResult("ok", session.state)

    async def verify(self, session, response):
        return perdure.Verdict(1, info=session.state)


def test_a_backend_that_edits_its_state_in_place_loses_and_doubles_nothing():
    outcome = play(InPlace, task(1), [calls("any"), says("")])

    assert outcome.row["calls"] == [[1, 2]]


class Meddler(perdure.StepAgent):
    def request(self, row, episode):
        for item in episode.transcript.items:
            item["content"] = "edited"
        return super().request(row, episode)

    def read(self, episode, items, reply):
        READS.append(episode.agent.state)
        more = {"role": "user", "content": "Sure?"}
        return perdure.AgentAction((*items, more), state={"by": {1: (2,)}})


def test_an_agent_sees_a_copy_of_the_episode_as_the_journal_has_it():
    READS.clear()
    recipe = {"environment": "counter", "agent": {"type": Meddler, "max_turns": 2}}

    outcome = play(recipe, task(1), [says("a"), says("b")])

    assert READS == [{}, {"by": {"1": [2]}}] and "edited" not in str(outcome.response.output)


class Clashing(Squatter):
    class Options(perdure.Options):
        max_turns: int = 5


class Drifting(Squatter):
    class Options(perdure.Options):
        share: Annotated[float, AfterValidator(lambda percent: percent / 100)] = 0
        api_key: str = ""


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        ({"type": Clashing}, "an option max_turns, which is Perdure's own key"),
        ({"type": Drifting, "share": 50}, "option share would change on being stored"),
        ({"type": Drifting, "api_key": "h8Yw72KnQb10UcSs66Dv"}, "agent.api_key holds a secret"),
    ],
)
def test_options_that_cannot_be_stored_as_given_are_refused(agent, said):
    with pytest.raises(perdure.BadInput, match=said):
        play({"environment": "counter", "agent": agent}, task(1))


def test_a_real_server_is_sent_only_the_key_that_the_recipe_names(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-service-1234")
    monkeypatch.setenv("OWN_KEY", "own-k7Qp2-Zr9x4")
    sent = []
    monkeypatch.setattr(
        server, "headers_for", lambda *a, **k: sent.append(headers_for(*a, **k)) or sent[-1]
    )

    play({"environment": "counter", "model": {"key_variable": "OWN_KEY"}}, task(1), model.url)

    # The first is made when the client is, and is never sent.
    assert {headers["Authorization"] for headers in sent[1:]} == {"Bearer own-k7Qp2-Zr9x4"}


class Careless(perdure.ModelApi):
    path = "/talk"

    def encode(self, request):
        return {"model": request.fields["model"], "text": request.items[0]["content"][5]}

    def decode(self, body, label):
        return body


def test_a_model_apis_mistakes_are_named():
    recipe = {"environment": "counter", "model": {"api": Careless}}
    with pytest.raises(perdure.BadInput, match=r"Task 0: Careless.encode\(\) raised IndexError"):
        play(recipe, task(1) | {"responses_create_params": {"input": "hi"}})

    outcome = play(recipe, task(1), [says("")])

    assert outcome.kind == "plugin_error" and "where Answer was expected" in outcome.cause
    assert Careless.path == "talk"
