"""SIGKILL in mid-run: of Gym's stateful server, of a worker that watches it, and of `serve`."""

import json
from collections import Counter
from pathlib import Path

import pytest

from tests.interop.real import PYTHON, examples, free_port
from tests.support.gate import Gate
from tests.support.processes import Process, lines, until, write_rows
from tests.support.tasks import task

pytestmark = pytest.mark.timeout(900)
COUNTER = "example_session_state_mgmt"
CALLS, WAVES = 5, 3


@pytest.fixture
def in_flight(request):
    """A run has three waves of this many episodes. `make soak-gym` gives the docs their figures."""
    return 64 if request.config.getoption("full_size") else 24


@pytest.fixture
def counter(real):
    yield (server := real.resources(COUNTER))
    server.kill()


def rows(number):
    tools = examples(COUNTER)[0]["responses_create_params"]["tools"]
    return [task(1, 2, 3, label=n, start=n + 1, tools=tools) for n in range(number)]


def start(shell, counter, episodes, in_flight, *flags):
    write_rows(shell.folder / "tasks.jsonl", rows(episodes))
    given = "--environment-url", counter.url, "--dataset", "tasks.jsonl", "--concurrency", in_flight
    return shell.start("run", "gym", *given, "-o", "out", *flags)


def answered(model):
    return sum(request.answered for request in list(model.requests))


def check(shell, model, episodes, file="out/rollouts.jsonl"):
    """Every episode right, and no call answered twice. Gives the number of rebuilds."""
    found = lines(shell.folder / file)
    assert sorted((row["initial_count"], row["reward"]) for row in found) == [
        (n + 1, 1) for n in range(episodes)
    ]
    times = Counter(request.key for request in model.requests if request.answered)
    assert (len(times), set(times.values())) == (episodes * CALLS, {1})
    assert not any(row["perdure"]["restarts"] for row in found)
    print(
        f"\n{len(found)} right, {(rebuilds := sum(row['perdure']['rebuilds'] for row in found))} rebuilds"
    )
    return rebuilds


def test_the_server_is_killed_and_restarted(shell, model, counter, in_flight):
    episodes = WAVES * in_flight
    run = start(shell, counter, episodes, in_flight, "--model-url", model.url)
    until(lambda: answered(model) >= episodes * 8 // 3, 600)
    counter.kill()
    counter.start()
    run.wait(0, seconds=600)

    assert check(shell, model, episodes) > 0
    [metrics] = json.loads((shell.folder / "out/rollouts_aggregate_metrics.json").read_text())
    assert metrics["key_metrics"]["mean/reward"] == 1 and "lacks the server's" not in run.output


@pytest.mark.parametrize("kill", [False, True])
def test_two_episode_workers(cluster, model, counter, in_flight, kill):
    episodes = WAVES * in_flight
    workers = [cluster.start("worker", "episodes") for _ in range(2)]
    for worker in (*workers, cluster.start("worker", "model", "--model-url", model.url)):
        worker.says("Serving")
    run = start(cluster, counter, episodes, in_flight)
    if kill:
        until(lambda: answered(model) >= episodes * 8 // 3, 600)
        workers[0].kill()
    run.wait(0, seconds=600)

    assert all("step=seed" in worker.output for worker in workers)
    assert (check(cluster, model, episodes) > 0) == kill


def test_gyms_collector_completes_though_serve_is_killed(real, shell, model, counter):
    def typed(n, row):
        return {"task_id": {"taskset": "sums", "task_id": str(n)}, "task_input": row}

    named = {"agent_ref": {"name": "counting_agent"}}
    write_rows(
        shell.folder / "tasks.jsonl",
        [row | named if n % 2 else typed(n, row) for n, row in enumerate(rows(48))],
    )
    command = ("serve", "gym", "--environment-url", counter.url, "--model-url", model.url)
    command += ("--port", port := free_port(), "--agent-name", "counting_agent")
    settings = {
        "input_jsonl_fpath": str(shell.folder / "tasks.jsonl"),
        "output_jsonl_fpath": str(shell.folder / "rollouts.jsonl"),
        "num_samples_in_parallel": 16,
        "environment_server_routes": {"sums": "perdure"},
    }
    model.script = gate = Gate(allowed=128)
    (serve := shell.start(*command)).says("Serving")
    script = Path(__file__).with_name("collect.py")
    collector = Process([PYTHON, script, port, json.dumps(settings)], shell.folder, real.env)
    try:
        # With all 16 at the model, each answer so far is on record, and none may be asked for again.
        until(lambda: (gate.allowed, gate.held) == (0, 16) or collector.status is not None, 300)
        assert collector.status is None, collector.output
        serve.kill()
        until(lambda: not gate.held)
        gate.open()
        shell.start(*command)
        collector.wait(0, seconds=400)
    finally:
        collector.kill()

    check(shell, model, 48, "rollouts.jsonl")
    assert lines(shell.folder / "rollouts_failures.jsonl") == []
    metrics = json.loads((shell.folder / "rollouts_aggregate_metrics.json").read_text())
    assert [entry["key_metrics"]["mean/reward"] for entry in metrics] == [1, 1]
