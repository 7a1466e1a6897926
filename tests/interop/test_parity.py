"""One-call environments: the same rewards and items as Gym's simple_agent. -s prints the table."""

import json
from uuid import uuid4

import httpx
import pytest

from tests.interop.real import block, examples
from tests.support.model import ScriptedModel, calls, says
from tests.support.schemas import instance

VERIFIERS = {
    "single_step_tool_use_with_argument_comparison": (
        "example",
        {"tool_call_comparator_config": {"word_count_similarity_threshold": 0.1}},
    ),
    "swe_pivot": ("example", {}),
    "image_tools": ("example", {}),
    "terminal_multi_harness": (
        "example",
        {"tool_call_comparator_config": {"string_similarity_threshold": 0.9}},
    ),
    "structured_outputs": ("structured_outputs_v4_example", {}),
    "mcqa": ("example", {}),
}


def expected(row):
    if "expected_answer" in row and "options" in row:
        return says(f"\\boxed{{{row['expected_answer']}}}")
    if "schema_str" in row:
        value, key = instance(json.loads(row["schema_str"])), row["tool_payload_key"]
        return calls((row["tool_name"], json.dumps({key: value} if key else value)))
    action = row["expected_action"]
    if "type" not in action:
        return says(f"<tool_call>{json.dumps(action)}</tool_call>")
    if action["type"] == "message":
        return says(action["content"])
    return calls(*[(call["name"], call["arguments"]) for call in action.get("calls", [action])])


def first_tool(row):
    return calls(
        ((row["responses_create_params"].get("tools") or [{"name": "look"}])[0]["name"], {})
    )


MODELS = {
    "the expected action": expected,
    "the first tool": first_tool,
    "a message": lambda _: says("Let me think about that."),
    "reasoning only": lambda _: says(None, reasoning_content="Hmm."),
}


@pytest.fixture(scope="module")
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture(scope="module")
def agent(real, model):
    policy = {"base_url": model.url, "api_key": "-", "model": "scripted"}
    policy |= {"return_token_id_information": False, "uses_reasoning_parser": True}
    link = {"type": "responses_api_models", "name": "policy"}
    config = {
        "policy": block("responses_api_models", "vllm_model", **policy),
        "agent": block(
            "responses_api_agents", "simple_agent", model_server=link, execute_tools=False
        ),
    }
    return [real.server(name, config).start() for name in config][-1]


def by_gym(agent, resources, row):
    """The order of Gym's single_agent_turn, which cannot itself be run without Ray."""

    def post(http, route, body):
        reply = http.post(route, json=body)
        assert reply.status_code == 200, reply.text[:2000]
        return reply.json()

    episode, task = (
        {"episode_id": {"rollout_id": "0-0"}},
        {"task_id": {"taskset": "t", "task_id": "0"}},
    )
    session = {"agent_session_id": uuid4().hex} | episode
    options = {"timeout": 60, "trust_env": False, "verify": False}
    with (
        httpx.Client(base_url=agent.url, **options) as a,
        httpx.Client(base_url=resources.url, **options) as r,
    ):
        post(
            r,
            "/seed_session",
            {"resources_session_id": uuid4().hex, "task_data": {}} | episode | task,
        )
        post(a, "/v1/agent_sessions", session | task | {"tool_accesses": []})
        response = post(a, "/ng-rollout/0-0/v1/responses", row["responses_create_params"])
        post(a, "/v1/agent_sessions/close", session)
        return post(r, "/verify", row | {"response": response})


def bare(value):
    """Without generated ids, and the fields that Gym's types fill in."""
    if isinstance(value, list):
        return list(map(bare, value))
    if isinstance(value, dict):
        return {k: bare(v) for k, v in value.items() if k not in ("id", "status") and v is not None}
    return value


@pytest.mark.parametrize("name", VERIFIERS)
async def test_the_same_rewards_and_items_as_gym(real, agent, client, model, name):
    dataset, settings = VERIFIERS[name]
    server, rewards = real.resources(name, **settings), {}
    recipe = {"extends": name, "environment": {"url": server.url}}
    for label, reply_to in MODELS.items():
        for row in examples(name, dataset):
            reply = reply_to(row)
            model.script = lambda _, reply=reply: reply
            model.requests.clear()
            ours, theirs = (await client.episode(recipe, row)).row, by_gym(agent, server, row)

            assert len(model.requests) == 2
            assert ours.get("reward") == theirs["reward"], (label, ours["perdure"])
            assert bare(ours["response"]["output"]) == bare(theirs["response"]["output"]), label
            assert ours["response"]["status"] == theirs["response"]["status"], label
            rewards.setdefault(label, []).append(ours["reward"])
    server.kill()

    print(f"\n| `{name}` |", *(f"{sum(column):g} |" for column in rewards.values()))
    every = [reward for column in rewards.values() for reward in column]
    assert (len(every), set(every)) == (20, {0, 1})
