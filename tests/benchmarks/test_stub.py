import asyncio
import time

import aiohttp
import pytest

from benchmarks.compare.stub import Stub
from tests.support.processes import until

pytestmark = pytest.mark.slow


async def ask(stub, episode, results=0, route="chat/completions"):
    prompt = {"role": "user", "content": f"Episode {episode}: count."}
    if route == "responses":
        body = {"input": [prompt, *[{"type": "function_call_output"}] * results]}
    else:
        body = {"messages": [prompt, *[{"role": "tool"}] * results]}
    async with aiohttp.request("POST", f"{stub.url}/{route}", json=body) as reply:
        return await reply.text()


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
async def test_it_calls_the_tool_until_the_last_call_and_writes_each_down(route):
    with Stub(calls=3) as stub:
        replies = [await ask(stub, 7, results, route) for results in range(3)]
        written = [(call.episode, call.step, call.answered) for call in stub.ledger().calls]
    assert ["increment_counter" in reply for reply in replies] == [True, True, False]
    assert written == [(7, 0, True), (7, 1, True), (7, 2, True)]


async def test_calls_beyond_the_slots_queue_and_hold_none_meanwhile():
    with Stub(calls=1, delay=0.05, slots=1) as stub:
        await asyncio.gather(ask(stub, 0), ask(stub, 1))
        first, second = stub.ledger().calls
    assert first.ended <= second.began


async def test_a_caller_that_hangs_up_leaves_a_cut_off_call():
    with Stub(calls=1, delay=3600) as stub:
        began = time.monotonic()
        assert stub.first_call_after(began) is None
        asking = asyncio.create_task(ask(stub, 0))
        await asyncio.to_thread(until, lambda: stub.first_call_after(began))
        asking.cancel()
        await asyncio.to_thread(until, lambda: stub.ledger().calls)
        assert (stub.ledger().cut_off, stub.ledger().answers) == (1, [])
