"""Many episodes at once."""

import time
from collections import defaultdict
from email.utils import formatdate
from itertools import pairwise

import pytest

from tests.support.history import eventually
from tests.support.model import error, says
from tests.support.tasks import tasks


@pytest.mark.timeout(900)
async def test_r16_two_hundred_episodes_obey_retry_after_in_each_form(client, model):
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
