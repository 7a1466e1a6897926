"""The Gym environment's ordinary work and bad input. tests/interop has the real servers."""

import json

import pytest
from aiohttp import web

import perdure
from tests.support.gym import TOOLS, StandIn, gym_task
from tests.support.history import labels
from tests.support.model import calls, in_turn, says
from tests.support.processes import lines, write_rows
from tests.support.tasks import run_command


async def test_each_episode_has_its_own_cookie_and_the_server_sees_its_indices(client, gym):
    rows = [gym_task(1, 2, label=n, start=10 * n) for n in range(2)]
    run = await client.run(gym.recipe() | {"repeats": 2}, rows)

    assert [outcome.reward async for outcome in run] == [1] * 4
    verified = [(b["_ng_task_index"], b["_ng_rollout_index"]) for _, b in gym.sent("verify")]
    assert sorted(verified) == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert (sorted(gym.counts.values()), gym.live) == ([3, 3, 13, 13], set())


@pytest.mark.parametrize(("echoes", "seeds"), [(True, 1), (False, 2)])
async def test_a_typed_seed_counts_only_if_its_id_is_echoed(play, echoes, seeds):
    with StandIn(typed=True, echoes=echoes) as gym:
        outcome = await play(gym.recipe(), gym_task(1, start=5) | {"task_id": 7})

    assert outcome.reward == 1
    sessions, bodies = zip(*gym.sent("seed_session"), strict=True)
    assert len(set(sessions)) == seeds
    assert bodies[0]["task_id"] == {"taskset": "default", "task_id": "7"}
    assert bodies[0]["task_data"] == {"initial_count": 5, "expected_count": 6, "task_id": 7}


async def test_a_hidden_restart_costs_no_score_and_no_model_call(play, model):
    with StandIn(proxied=True) as gym:
        model.script = in_turn(calls(("increment_counter", {"count": 1})), says("."))
        gym.after["increment_counter"] = [lambda _: gym.counts.clear()]
        outcome = await play(gym.recipe(), gym_task(1, start=5))

    assert (outcome.reward, len(model.requests), gym.live) == (1, 2, set())
    assert "left_open" not in outcome.row["perdure"]


async def test_a_seeds_observation_is_one_user_message(play, model, gym):
    gym.after["seed_session"] = [lambda _: {"observation": "It is dark."}]
    outcome = await play(gym.recipe(), gym_task(1))

    seen = {"role": "user", "content": "It is dark."}
    assert [request.history.count(seen) for request in model.requests] == [1, 1, 1]
    verified = gym.sent("verify")[0][1]["responses_create_params"]["input"]
    assert verified == outcome.row["responses_create_params"]["input"]
    assert verified[1:] == [seen | {"type": "message"}]


async def test_no_name_of_a_tool_reaches_a_control_route(play, model, gym):
    names = [
        "verify",
        "seed_session",
        "close_session",
        "aggregate_metrics",
        "a/../verify",
        "verify?",
    ]
    offered = [TOOLS[0] | {"name": name} for name in names]
    model.script = in_turn(calls(*[(name, {}) for name in (*names, "hidden")]), says("done"))
    await play(gym.recipe(), gym_task(0, tools=offered + TOOLS))

    assert [route for route, _, _ in gym.log] == ["seed_session", "verify", "close_session"]
    assert [result.count("Unknown tool") for result in model.requests[1].results] == [1] * 7


async def test_what_a_handler_says_is_the_tools_result_even_its_500(play, model, gym):
    gym.after["get_counter_value"] = [lambda _: web.json_response("KeyError", status=500)]
    model.script = in_turn(calls(("get_counter_value", {}), ("increment_counter", "{")), says("."))
    outcome = await play(gym.recipe(), gym_task(0))

    raised, unparsed = model.requests[1].results
    assert (outcome.reward, raised) == (1, '"KeyError"')
    assert json.loads(unparsed)["error"].startswith("Invalid tool call arguments: JSONDecodeError(")


async def test_a_one_call_recipe_takes_each_step_once(client, temporal, model, gym):
    recipe = {"extends": "swe_pivot", "environment": {"url": gym.url}}
    outcome = await client.episode(recipe, gym_task(1))

    steps = [label.split()[0] for label in await labels(temporal, outcome.episode_id)]
    assert " ".join(steps) == "seed open_agent model close_agent verify close_resources"
    assert [item["type"] for item in gym.sent("verify")[0][1]["response"]["output"]] == [
        "function_call"
    ]

    executing = await client.episode(recipe | {"agent": {"execute_tools": True}}, gym_task(1))
    assert (executing.step, executing.kind) == ("tool", "tool_not_granted")
    assert (len(gym.sent("verify")), gym.sent("increment_counter"), gym.live) == (1, [], set())


@pytest.mark.parametrize("route", ["seed_session", "verify"])
async def test_a_rejected_row_fails_with_the_servers_own_words(play, gym, route):
    detail = [{"loc": ["body", "colour"], "msg": "Field required", "input": "x" * 9000}]
    gym.after[route] = [lambda _: web.json_response({"detail": detail}, status=422)]
    outcome = await play(gym.recipe(), gym_task(1))

    assert (outcome.step, outcome.kind) == (route.split("_")[0], "environment_rejected")
    assert outcome.cause == f"{gym.url}/{route} answered 422: body.colour: Field required"
    assert "reward" not in outcome.row and outcome.row["expected_count"] == 1


@pytest.mark.parametrize("reward", [None, "1", float("nan")])
async def test_a_reward_that_is_no_number_is_a_failure(play, gym, reward):
    gym.after["verify"] = [lambda _: {"reward": reward}]

    assert (await play(gym.recipe(), gym_task(0))).kind == "verifier_error"


async def test_bad_input_is_refused_before_anything_starts(client, model, gym):
    routed = {"type": "gym", "routes": {"sums": gym.url}}
    for environment, row, message in [
        ({"type": "gym", "routes": {"sums": None}}, gym_task(1), "routes.sums has no value"),
        ({"type": "gym"}, gym_task(1), "--environment-url"),
        ({"type": "counter", "url": gym.url}, gym_task(1), "counter takes no environment.url"),
        ({"type": "gym", "url": "http://me:pw@127.0.0.1"}, gym_task(1), "cannot hold a password"),
        ({"type": "gym", "url": model.url}, gym_task(1), "not a NeMo Gym resources server.*404"),
        ({"type": "gym", "url": gym.url}, {"question": "?"}, "Task 0.*responses_create_params"),
        (routed, gym_task(1) | {"task_source": "sum"}, "no 'sum'. Did you mean 'sums'"),
        (routed, gym_task(1), "no agent_ref.name or task_source"),
        (routed | {"allowed_agents": ["mini_swe"]}, gym_task(1), "'simple' is not in.*mini_swe"),
    ]:
        with pytest.raises(perdure.BadInput, match=message):
            await client.run({"environment": environment}, [row])
    gym.stop()
    with pytest.raises(perdure.BadInput, match=f"{gym.url} does not answer"):
        await client.run(gym.recipe(), [gym_task(1)])
    assert (gym.log, model.requests) == ([], [])


def test_rows_go_to_their_own_servers_whose_metrics_outlast_them(shell, model, gym):
    names = [{"agent_ref": {"name": "a"}}, {"task_source": "a"}, {"agent_ref": {"name": "other"}}]
    write_rows(shell.folder / "tasks.jsonl", [gym_task(1) | name for name in names])
    with StandIn() as routed:
        flags = ("--environment-url", gym.url, "--set", f"environment.routes.a={routed.url}")
        shell.run(*(command := run_command(model, *flags, recipe="gym")))
    assert [len(server.sent("verify")) for server in (gym, routed)] == [1, 2]
    assert gym.sent("aggregate_metrics")[0][1]["verify_responses"][0]["response"].keys() == {
        "usage"
    }
    gym.stop()
    (path := shell.folder / "out/rollouts_aggregate_metrics.json").unlink()
    shell.run(*command)

    entries = {e["agent_ref"]["name"]: e["agent_metrics"] for e in json.loads(path.read_text())}
    assert {name: e["rows"] for name, e in entries.items()} == {"simple": 1, "a": 2}
    assert {name: "stderr/reward" in e for name, e in entries.items()} == {
        "simple": False,
        "a": True,
    }
    assert [e["mean/reward_with_failures"] for e in entries.values()] == [1, 1]
    assert [row["reward"] for row in lines(shell.folder / "out/rollouts.jsonl")] == [1] * 3
