"""Sessions on a Gym server that cannot be shown to be one process."""

import asyncio
import json
import random
from collections import defaultdict
from dataclasses import replace
from itertools import count

import pytest

from perdure.core.connections import Connections
from perdure.core.errors import Exhausted, NotSent
from perdure.core.types import EpisodeId, Response, Task, ToolCall, Verdict
from perdure.environments.backend import Session
from perdure.integrations.nemo_gym import confirm, line
from perdure.integrations.nemo_gym.backend import GymBackend
from tests.support.gym import TOOLS, StandIn, gym_task
from tests.support.history import eventually
from tests.support.plugins import checked

ADD, READ = ("increment_counter", {"count": 1}), ("get_counter_value", {})


@pytest.fixture
def proxied():
    with StandIn(proxied=True) as server:
        yield server


@pytest.fixture
async def play(monkeypatch):
    """The reward of a session that has to get from 5 to 7. A move may be something to await."""
    monkeypatch.setattr(confirm, "_PAUSE", 0)
    connections = Connections()

    async def play(gym, *moves, **spec):
        resources = GymBackend(checked({"type": "gym", "url": gym.url, **spec}), connections)
        row = gym_task(1, 1, start=5)
        session = Session(EpisodeId("run", 0, 0), 1, Task(row), tuple(TOOLS), {}, None, row)
        session = replace(session, state=(await resources.seed(session)).state)
        try:
            for move in moves:
                if callable(move):
                    await move()
                    continue
                call = ToolCall(call_id="c", name=move[0], arguments=json.dumps(move[1]))
                session = replace(session, state=(await resources.call(session, call)).state)
            return (await resources.verify(session, Response({"output": []}))).reward
        finally:
            await resources.close(session)

    yield play
    assert connections.sessions == 0
    await connections.aclose()


def restart_after(gym, route, calls):
    gym.after[route] = [None] * (calls - 1) + [lambda _: gym.counts.clear()]


@pytest.mark.parametrize(("moves", "reward"), [((ADD, ADD, READ), 1), ((ADD, READ), 0)])
async def test_a_direct_session_is_not_replayed_and_a_proxied_one_is_once(
    play, gym, proxied, moves, reward
):
    assert [await play(server, *moves) for server in (gym, proxied)] == [reward] * 2
    assert [len(server.sent("verify")) for server in (gym, proxied)] == [1, 2]
    assert len(proxied.sent("close_session")) == 2


@pytest.mark.parametrize(
    ("route", "calls"),
    [("seed_session", 1), ("seed_session", 2), *(("increment_counter", n) for n in range(1, 5))],
)
async def test_no_one_restart_changes_the_score_even_in_the_replay(play, proxied, route, calls):
    restart_after(proxied, route, calls)

    assert (await play(proxied, ADD, ADD), proxied.live) == (1, set())
    assert len(proxied.sent("verify")) > 2


async def test_a_restart_gives_no_wrong_1_either(play, proxied):
    restart_after(proxied, "seed_session", 1)

    assert await play(proxied, ("increment_counter", {"count": 7})) == 0


async def test_an_agent_that_was_shown_lost_state_is_not_scored(play, proxied):
    restart_after(proxied, "increment_counter", 1)

    with pytest.raises(NotSent, match="at call 2, get_counter_value, 5 replays"):
        await play(proxied, ADD, READ, ADD)


@pytest.mark.parametrize(("moves", "reward"), [((ADD,), 0), ((ADD, ADD), 1)])
async def test_a_tool_with_random_output_is_no_loss(play, proxied, moves, reward):
    clock = count()
    proxied.after["get_counter_value"] = [lambda _: {"time": next(clock)}] * 9

    assert await play(proxied, READ, *moves) == reward


async def test_a_score_that_may_be_bad_luck_or_a_restart_is_a_failure(play, proxied):
    clock = count()
    proxied.after["get_counter_value"] = [lambda _: {"time": next(clock)}] * 9
    restart_after(proxied, "increment_counter", 1)

    with pytest.raises(Exhausted, match="chance or a restart"):
        await play(proxied, READ, ADD, ADD)


@pytest.mark.parametrize("chance", [0.2, 0.9])
async def test_a_random_judge_keeps_its_mean(chance):
    draw = random.Random(1)

    async def judge():
        return Verdict(float(draw.random() < chance))

    async def replay():
        return confirm.Replay(None, await judge())

    own = [await judge() for _ in range(4000)]
    kept = [await confirm.confirmed("url", verdict, replay, judge) for verdict in own]

    assert sum(a.reward != b.reward for a, b in zip(own, kept, strict=True)) < 0.002 * len(own)


async def test_a_replay_with_another_secret_takes_no_score_away(play, proxied):
    secrets = count()
    proxied.after["seed_session"] = [lambda _: {"observation": f"Riddle {next(secrets)}"}] * 9
    proxied.after["verify"] = [None, *[lambda _: {"reward": 0}] * 9]

    assert await play(proxied, ADD, ADD) == 1


async def test_tools_that_may_not_be_replayed_are_not_and_that_is_said(
    play, proxied, caplog, monkeypatch
):
    monkeypatch.setattr("perdure.core.log._said", {})

    assert await play(proxied, ADD, ADD, recovery="fail") == 1
    assert len(proxied.sent("increment_counter")) == 2 and "scored unconfirmed" in caplog.text


class Workers(StandIn):
    """Each connection reaches another process."""

    def __init__(self):
        super().__init__()
        self.processes, self.pinged = defaultdict(lambda: defaultdict(int)), []

    async def _describe(self, request):
        self.pinged.append(request.transport)
        return await super()._describe(request)

    async def _answer(self, request):
        await request.read()
        self.counts = self.processes[request.transport]
        return await super()._answer(request)


async def test_sessions_side_by_side_each_keep_to_one_of_several_workers(play):
    with Workers() as gym:
        for _ in range(2):
            assert await asyncio.gather(*(play(gym, ADD, ADD) for _ in range(8))) == [1] * 8

    assert (len(gym.sent("verify")), len(gym.processes)) == (16, 8)


async def test_an_idle_session_keeps_its_connection_and_is_confirmed_if_it_loses_it(
    play, monkeypatch
):
    monkeypatch.setattr(line, "_PING_AFTER", 0.5)

    async def idle():
        await eventually(lambda: set(gym.processes) & set(gym.pinged))

    async def cut():
        gym._loop.call_soon_threadsafe(next(iter(gym.processes)).close)
        await asyncio.sleep(0.2)

    with Workers() as gym:
        assert (await play(gym, ADD, idle, ADD), len(gym.sent("verify"))) == (1, 1)
    with Workers() as gym:
        assert await play(gym, ADD, cut, ADD) == 1
