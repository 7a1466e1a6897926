"""An agent that owns its loop, while the worker that holds its gateway is killed."""

import asyncio
import json
from itertools import count

import httpx
import openai
import pytest

from tests.support.model import says
from tests.support.processes import lines, write_rows
from tests.support.puppet import Puppets, soon
from tests.support.tasks import run_command, task

pytestmark = pytest.mark.slow


@pytest.fixture
def puppets(shell, model):
    samples = count(1)
    model.script = lambda _: says(f"sample {next(samples)}")
    puppets = Puppets(shell.folder / "puppets")
    (shell.folder / "r.yaml").write_text(json.dumps(puppets.recipe()))
    write_rows(shell.folder / "tasks.jsonl", [task(3)])
    yield puppets
    puppets.release()


async def retry_io(ask):
    async with asyncio.timeout(90):
        while True:
            try:
                return await ask()
            except (openai.APIConnectionError, httpx.TransportError):
                await asyncio.sleep(0.1)


async def row_after(run, shell):
    await asyncio.to_thread(run.wait, 0)
    [row] = lines(shell.folder / "out/rollouts.jsonl")
    return (
        row["reward"],
        row["perdure"]["termination"],
        row["perdure"]["restarts"],
        row["perdure"].get("caught_up"),
    )


async def test_the_gateway_comes_back_at_the_same_address(shell, model, puppets):
    run = shell.start(*(command := run_command(model, recipe="r.yaml")))
    agent = await puppets.next()
    await agent.say("a"), await agent.add(1)

    run.kill(family=True)
    run = shell.start(*command)

    assert await retry_io(lambda: agent.say("a")) == "sample 2"
    await agent.add(1), await agent.add(1)
    agent.exit(3)
    assert await row_after(run, shell) == (1, "agent_error", 0, None)


@pytest.mark.parametrize("status", [0, 1])
async def test_an_outage_longer_than_the_agents_retries_is_not_its_fault(
    shell, model, puppets, status
):
    run = shell.start(*(command := run_command(model, recipe="r.yaml")))
    agent = await puppets.next()
    await agent.say("a"), await agent.add(1)

    run.kill()
    with pytest.raises(openai.APIConnectionError):
        await agent.say("b")
    agent.exit(status)
    run = shell.start(*command)

    agent = await puppets.next()
    assert [await agent.say("a"), await agent.say("b")] == ["sample 1", "sample 2"]
    await agent.add(3)
    agent.exit()
    assert await row_after(run, shell) == (1, "completed", 1, {"matched": 1, "recorded": 1})


async def test_a_call_in_flight_outlives_the_episode_worker(cluster, model, tmp_path):
    puppets, go = Puppets(tmp_path / "puppets"), []

    async def held(_):
        await soon(lambda: go)
        return says("once")

    model.script = held
    (tmp_path / "r.yaml").write_text(json.dumps(puppets.recipe()))
    write_rows(tmp_path / "tasks.jsonl", [task(3)])
    cluster.start("worker", "model", "--model-url", model.url)
    worker = cluster.start("worker", "episodes")
    run = cluster.start(*run_command(model, recipe="r.yaml"))
    agent = await puppets.next()
    asking = asyncio.create_task(retry_io(lambda: agent.say("a")))
    await soon(lambda: model.requests)

    worker.kill()
    go.append(True)
    cluster.start("worker", "episodes")

    assert (await asking, len(model.requests)) == ("once", 1)
    await agent.add(3)
    agent.exit()
    assert await row_after(run, cluster) == (1, "completed", 0, None)
