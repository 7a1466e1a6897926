"""Each way that Gym's servers are driven, on the real ones."""

import asyncio
import json
from contextlib import aclosing

from perdure.integrations.nemo_gym.server import GymServer
from tests.activities.test_tokens import FIELDS, GENERATED, as_vllm
from tests.interop.real import block, examples
from tests.support.model import calls, error, in_turn, says
from tests.support.processes import lines, write_rows
from tests.support.tasks import run_command


def gym(server, **more):
    return {"environment": {"type": "gym", "url": server.url}, **more}


async def test_a_typed_seed_and_token_ids_pass_gyms_own_validation(real, client, model):
    server = real.resources("example_single_tool_call")
    script = in_turn(calls(("get_weather", {"city": "Oslo"})), says("Cold."))
    model.script = lambda request: as_vllm(
        json.loads(json.dumps(script(request))), 2 * len(request.results)
    )
    outcome = await client.episode(gym(server), examples("example_single_tool_call")[0])

    assert (outcome.reward, "left_open" in outcome.row["perdure"]) == (1, False)
    assert json.loads(model.requests[1].results[0])["city"] == "Oslo"
    assert outcome.response.output[0][FIELDS[1]] == GENERATED[0]


async def test_a_gymnasium_server_judges_each_reply_and_is_rebuilt(real, client, model):
    server = real.resources("example_multi_turn_gymnasium")
    row = {
        "responses_create_params": {"input": "One?"},
        "follow_ups": ["Two?", "Three?"],
        "expected_answer": "3",
    }

    async def script(request):
        if (turn := len(request.history) // 2 + 1) == 3:
            await asyncio.to_thread(lambda: (server.kill(), server.start()))
        return says(str(turn))

    model.script = script
    outcome = await client.episode(gym(server), row)

    said = [message["content"] for message in model.requests[-1].history]
    assert (said, len(model.requests)) == (["One?", "1", "Two?", "2", "Three?"], 3)
    assert (outcome.reward, outcome.row["terminated"], outcome.row["perdure"]["rebuilds"]) == (
        1,
        True,
        1,
    )
    cut = await client.episode(gym(server, agent={"max_turns": 1}), row)
    assert (cut.reward, cut.termination, cut.row["truncated"]) == (0, "max_turns", True)


async def test_a_rejected_row_and_a_failed_judge_are_no_reward(real, client, model):
    model.script = in_turn(says("42"))
    rejected = await client.episode(
        gym(real.resources("example_session_state_mgmt")), examples("mcqa")[0]
    )
    assert rejected.step == "seed" and "body.initial_count: Field required" in rejected.cause

    judge = {
        "responses_api_models": {
            "stub": {"entrypoint": "app.py", "host": "127.0.0.1", "port": model.port}
        }
    }
    settings = {
        "domain": "other",
        "judge_prompt_template_fpath": "prompt_templates/equivalence_llm_judge.txt",
        "judge_model_server": {"type": "responses_api_models", "name": "judge"},
        "judge_responses_create_params": {"input": []},
    }
    config = {
        "judge": judge,
        "resources": block("resources_servers", "equivalence_llm_judge", **settings),
    }
    server = real.server("resources", config).start()
    model.script = lambda request: says("42") if "messages" in request.body else error(400, "no")
    failed = await client.episode(gym(server), examples("equivalence_llm_judge")[0])
    assert (failed.kind, failed.row["_ng_failure_class"]) == ("judge_failed", "judge_failed")


def test_the_metrics_file_has_the_servers_own_figures(real, shell, model):
    model.script = in_turn(says("\\boxed{B}"))
    write_rows(shell.folder / "tasks.jsonl", examples("mcqa"))
    flags = ("--environment-url", real.resources("mcqa").url, "--repeats", 3)
    shell.run(*run_command(model, *flags, recipe="mcqa"))

    [entry] = json.loads((shell.folder / "out/rollouts_aggregate_metrics.json").read_text())
    rewards = [row["reward"] for row in lines(shell.folder / "out/rollouts.jsonl")]
    assert 0 < entry["key_metrics"]["majority@3/accuracy"] == 100 * sum(rewards) / 15


async def test_a_real_server_is_known_to_be_direct(real):
    server = real.resources("example_session_state_mgmt")
    async with aclosing(GymServer(server.url)) as gym:
        assert (await gym.connect())[0].direct
    server.kill()
