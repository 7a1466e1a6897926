"""`perdure serve`, from a plain HTTP client. tests/interop has Gym's own collector."""

import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import httpx
import pytest
import yaml

from tests.activities.test_tokens import FIELDS, GENERATED, LOG_PROBS, PROMPTS, as_vllm
from tests.support.gate import Gate
from tests.support.gym import gym_task
from tests.support.model import error, follows_the_prompt
from tests.support.processes import until
from tests.support.tasks import task

NAMED = {"_ng_task_index": 7, "_ng_rollout_index": 3}


class Serve:
    def __init__(self, shell, model, *flags, recipe="counter", **env):
        self.process = shell.start(
            "serve", recipe, "--port", 0, "--model-url", model.url, *flags, **env
        )
        self.port = int(self.process.says(r"Serving /run at http://127.0.0.1:(\d+)")[1])
        self.http = httpx.Client(
            base_url=f"http://127.0.0.1:{self.port}", timeout=120, trust_env=False
        )

    def run(self, body):
        reply = self.http.post("/run", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def send(self, body):
        """A request whose reply will never be read."""
        data, line = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        line.sendall(
            b"POST /run HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        return line


def typed(row, **ids):
    task_id = {"taskset": "sums", "task_id": "7"}
    return {
        "episode_id": {"rollout_id": "7-3", **ids},
        "task": {"task_id": task_id, "task_input": row},
    }


def test_flat_and_typed_replies_and_failures_are_in_gyms_form(shell, model, gym):
    serve = Serve(shell, model, "--environment-url", gym.url, "--agent-name", "mine", recipe="gym")
    flat = serve.run(gym_task(1) | NAMED | {"agent_ref": {"name": "mine"}})
    assert (flat["reward"], flat["agent_ref"]) == (1, {"name": "mine"})
    assert NAMED.items() <= flat.items() and NAMED.items() <= gym.sent("verify")[0][1].items()

    reply = serve.run(typed(gym_task(2)))
    assert (reply["result"]["reward"], reply["failure"], reply["task_id"]["task_id"]) == (
        1,
        None,
        "7",
    )
    assert not [key for key in reply["result"] if key.startswith("_ng_")]
    assert "_ng_task_index" not in gym.sent("verify")[1][1]
    metrics = serve.http.post("/aggregate_metrics", json={"verify_responses": [flat]})
    assert metrics.json()["agent_metrics"].items() >= {"rows": 1, "mean/reward": 1}.items()

    model.script = lambda _: error(400, "not that")
    flat, reply = serve.run(gym_task(1)), serve.run(typed(gym_task(1)))
    assert (flat["_ng_failure_stage"], flat["_ng_failure_terminal"], "reward" in flat) == (
        "agent",
        True,
        False,
    )
    assert reply["result"] is None and "not that" in reply["failure"]["failure_reason"]

    config = yaml.safe_load(serve.http.get("/global_config_dict_yaml").json())
    front = config["perdure_for_mine"]["environment_servers"]["perdure"]
    assert (front["port"], front["agent_server"]["name"]) == (
        serve.port,
        "mine",
    ) and "mine" in config


def test_a_request_joins_its_episode_only_until_the_reply_is_delivered(shell, model):
    model.script = gate = Gate(allowed=1)
    serve, body = Serve(shell, model), task(1) | NAMED
    with serve.send(body):
        until(lambda: gate.held and len(model.requests) == 2)
    gate.open()
    until(lambda: len(model.requests) == 3)

    others = [body | {"_ng_attempt_index": 1}, body | {"_ng_rollout_index": 4}, body | {"note": 1}]
    episodes = [serve.run(other)["perdure"]["episode_id"] for other in others]
    episodes.append(Serve(shell, model, "--scope", "other").run(body)["perdure"]["episode_id"])
    assert len(model.requests) == 15
    episodes.append(serve.run(dict(reversed(body.items())))["perdure"]["episode_id"])
    assert len(model.requests) == 15
    episodes += [serve.run(body)["perdure"]["episode_id"] for _ in range(2)]
    assert (len(model.requests), len(set(episodes))) == (21, 7)


def test_two_live_requests_never_get_the_same_sample(shell, model):
    model.script = gate = Gate()
    serve, body = Serve(shell, model), task(1) | NAMED
    with ThreadPoolExecutor() as pool:
        older = pool.submit(serve.run, body)
        until(lambda: gate.held)
        with serve.send(body) as newer:
            serve.http.get("/health")
            gate.open()
            (reply := HTTPResponse(newer)).begin()
            delivered = json.load(reply)

    assert delivered["perdure"]["episode_id"] != older.result()["perdure"]["episode_id"]
    assert (delivered["reward"], older.result()["reward"], len(model.requests)) == (1, 1, 6)


def test_rows_with_no_id_never_join_and_are_cancelled_when_their_client_leaves(shell, model):
    model.script = gate = Gate()
    serve = Serve(shell, model)
    with serve.send(task(1)), ThreadPoolExecutor() as pool:
        staying = pool.submit(serve.run, task(1))
        until(lambda: gate.held == 2)
        with serve.send(task(1)):
            until(lambda: gate.held == 3)
        until(lambda: gate.held == 2)
        gate.open()
        assert staying.result()["reward"] == 1


@pytest.mark.slow
def test_token_ids_are_exact_across_a_kill_and_delivery_is_remembered(shell, model):
    gate, body = Gate(allowed=2), task(1, 2, label="tokens") | NAMED

    async def script(request):
        await gate(request)
        return as_vllm(follows_the_prompt(request), len(request.results))

    model.script = script
    first = Serve(shell, model)
    with first.send(body):
        until(lambda: gate.held and len(model.requests) == 3)
        first.process.kill()
    until(lambda: not gate.held)
    gate.open()
    second = Serve(shell, model, "--port", first.port)
    reply = second.run(body)

    spoken = [item for item in reply["response"]["output"] if FIELDS[0] in item]
    # JSON has no minus infinity.
    finite = [[max(value, -sys.float_info.max) for value in turn] for turn in LOG_PROBS]
    assert [[item[field] for item in spoken] for field in FIELDS] == [PROMPTS, GENERATED, finite]
    assert sum(request.answered for request in model.requests) == 4
    second.process.kill()
    assert Serve(shell, model).run(body)["perdure"]["episode_id"] != reply["perdure"]["episode_id"]


MALFORMED = [
    (
        {"responses_create_params": {"input": [{"role": "me"}]}},
        "responses_create_params.input.0.role",
    ),
    (task(1) | {"_ng_rollout_index": "3"}, "_ng_rollout_index"),
    (task(1) | {"_ng_rollout_id": "../x"}, "_ng_rollout_id"),
    (typed(task(1), attempt=-1), "episode_id.attempt"),
    ({"episode_id": {"rollout_id": "a"}}, "task"),
    ({"episode_id": "x", "task": {}}, "episode_id"),
    ([], ""),
]


def test_what_is_malformed_too_large_too_many_or_not_let_in(shell, model):
    model.script = gate = Gate()
    serve = Serve(
        shell, model, "--concurrency", 1, "--max-waiting", 0, PERDURE_SERVE_TOKEN="open sesame"
    )
    http = serve.http
    assert [http.get("/health").status_code, http.post("/run", json=task(1)).status_code] == [
        200,
        401,
    ]
    assert (
        http.get("/global_config_dict_yaml", headers={"Authorization": "Bearer no"}).status_code
        == 401
    )
    http.headers["Authorization"] = "Bearer open sesame"
    assert http.post("/run", json=task(1), headers={"Origin": "null"}).status_code == 403
    for body, field in MALFORMED:
        reply = http.post("/run", json=body)
        assert (reply.status_code, ".".join(reply.json()["detail"][0]["loc"][1:])) == (422, field)
    assert http.post("/run", content=b'{"a": ').status_code == 422
    assert (
        http.post("/aggregate_metrics", json={"verify_responses": [{"reward": "1"}]}).status_code
        == 422
    )
    assert http.post("/run", content=iter([b" " * 2**20] * 33)).status_code == 413
    assert model.requests == []

    with ThreadPoolExecutor() as pool:
        admitted = pool.submit(serve.run, task(1) | NAMED)
        until(lambda: gate.held)
        refused = serve.run(task(2))
        gate.open()
    assert (refused["_ng_failure_stage"], refused["_ng_failure_terminal"]) == ("admission", False)
    rows = [
        admitted.result(),
        NAMED | {"_ng_rollout_index": 4, "reward": 0},
        {"reward": 0, "mask_sample": True},
    ]
    metrics = http.post("/aggregate_metrics", json={"verify_responses": rows}).json()[
        "agent_metrics"
    ]
    assert (metrics["mean/reward"], metrics["pass@2/accuracy"]) == (0.5, 100)
    assert metrics["ci95_low/reward"] < 0.5 < metrics["ci95_high/reward"]
    huge = [{"reward": sign * 1.7e308, "answer": 10**400} for sign in (1, 1, -1)]
    said = http.post("/aggregate_metrics", json={"verify_responses": huge})
    assert said.status_code == 200 and "Infinity" not in said.text and "NaN" not in said.text
    assert "Traceback" not in serve.process.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--agent-name", "perdure"), "cannot route"),
        (("--set", "environment.type=gym"), "--environment-url"),
    ],
)
def test_bad_flags_are_refused(shell, model, flags, message):
    assert message in shell.run("serve", "counter", "--model-url", model.url, *flags, status=2)


def test_a_port_that_is_taken_is_named(shell, model):
    said = shell.run("serve", "counter", "--model-url", model.url, "--port", model.port, status=2)

    assert str(model.port) in said and "another --port" in said
