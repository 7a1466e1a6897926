"""Many episodes at once."""

import time
from collections import defaultdict
from email.utils import formatdate
from itertools import pairwise

import pytest

from tests.support.history import eventually
from tests.support.model import error, says
from tests.support.processes import lines, until, write_rows
from tests.support.tasks import run_command, tasks

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
async def test_two_hundred_episodes_obey_retry_after_in_each_form(client, model):
    arrivals, busy = defaultdict(list), True

    def script(request):
        number = int(request.prompt.split()[0][1:])
        arrivals[number].append(now := time.time())
        hints = [{"Retry_After": "3"}, {"Retry_After": formatdate(now + 4, usegmt=True)}, {}]
        return error(429, "slow down", **hints[number % 3]) if busy else says("0")

    model.script = script
    run = await client.run({"environment": "counter", "concurrency": 200}, tasks(200, 0))
    await eventually(
        lambda: len(arrivals) == 200 and min(map(len, list(arrivals.values()))) > 6, 600
    )
    busy = False

    assert [outcome.reward async for outcome in run] == [1] * 200
    for number, times in arrivals.items():
        assert min(b - a for a, b in pairwise(times)) > (0.3 if number % 3 == 2 else 2.9)


def test_ten_thousand_episodes_halt_at_the_first_calls_and_can_be_cancelled(shell, model):
    write_rows(shell.folder / "tasks.jsonl", tasks(10_000, 0))
    model.script = lambda _: error(401, "Incorrect API key provided")
    command, out = run_command(model, "--concurrency", 8), shell.folder / "out"

    assert "Halted" in shell.run(*command, status=1)
    assert len(model.requests) <= 8

    model.script = lambda _: says("0")
    running = shell.start(*command)
    until(lambda: {r["_ng_task_index"] for r in lines(out / "rollouts.jsonl")} >= set(range(9)))
    shell.run("cancel", "out")
    running.wait(1)
    failures = lines(out / "rollouts_failures.jsonl")
    assert {row["perdure"]["termination"] for row in failures} <= {"cancelled"}
