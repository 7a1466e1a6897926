"""One server's trial: start it, play its example rows, and say how that went."""

import asyncio
import re
from typing import Any, NamedTuple

import perdure
from benchmarks.survey.shipped import Shipped, shipped
from perdure.core.text import one_line
from tests.interop.real import Gym, Server
from tests.support.model import Request, calls, says
from tests.support.schemas import instance

RUNS, OWN_AGENT, FAILS = "runs", "own agent", "fails"
RAY, MODULE, NO_START, NO_ROWS = "ray", "module", "no start", "no rows"
_ONE_CALL = ("tool_simulation_agent", "non_executing_simple_agent")
_PLAIN = (*_ONE_CALL, "simple_agent", "gymnasium_agent")
_ROWS = 5


class Finding(NamedTuple):
    verdict: str
    detail: str = ""


def policy(request: Request) -> Any:
    """Call the first tool on offer, if there is one, and then answer."""
    tools = [tool["function"] for tool in request.body.get("tools", ())]
    if tools and request.history[-1]["role"] != "tool":
        return calls((tools[0]["name"], instance(tools[0].get("parameters") or {"type": "object"})))
    return says("The answer is \\boxed{A}.")


def judge(request: Request) -> Any:
    """It answers in good form, and has no opinion."""
    if "messages" in request.body:
        return says("No opinion.")
    text = {"type": "output_text", "text": "No opinion.", "annotations": []}
    message = {"type": "message", "id": "m", "role": "assistant", "content": [text]}
    asked = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {
        "id": "r",
        "object": "response",
        "created_at": 0,
        "model": "m",
        "output": [message],
    } | asked


async def trial(name: str, gym: Gym, client: perdure.Client, judge_port: int) -> Finding:
    if not (found := shipped(name)):
        return Finding(NO_START, "It ships no config of its own.")
    server = gym.server("surveyed", found.config(judge_port))
    try:
        await asyncio.to_thread(server.start, 90)
    except AssertionError:
        return _why_not(server.log.read_text(errors="replace"))
    else:
        return await _play(found, server, client) if found.rows else Finding(NO_ROWS)
    finally:
        await asyncio.to_thread(server.kill)


async def _play(found: Shipped, server: Server, client: perdure.Client) -> Finding:
    recipe = {
        "extends": "one_call" if found.agent in _ONE_CALL else "gym",
        "environment": {"url": server.url},
        "agent": {"max_turns": 3},
        "limits": {"seed": 30, "tool": 30, "verify": 30, "cleanup": 20},
        "limit": _ROWS,
    }
    if group := found.settings.get("num_rollouts_per_prompt"):
        recipe |= {"limit": 1, "repeats": group}
    try:
        run = await client.run(recipe, found.rows)
        async with asyncio.timeout(150):
            outcomes = [outcome async for outcome in run]
        failed = [f"{o.step}: {o.cause}" for o in outcomes if isinstance(o, perdure.Failed)]
        trouble = failed and f"{len(failed)} of {len(outcomes)} fail, at {failed[0]}"
    except perdure.BadInput as refusal:
        trouble = f"Refused: {refusal}"
    except TimeoutError:
        await run.cancel()
        trouble = "It did not finish in 150 s."
    if found.agent not in _PLAIN:
        agent = f"`{found.agent}`" if found.agent else "No agent is configured"
        return Finding(OWN_AGENT, f"{agent}. {_tidy(trouble) if trouble else 'It gives scores.'}")
    return Finding(FAILS, _tidy(trouble)) if trouble else Finding(RUNS)


def _why_not(log: str) -> Finding:
    if "Ray is not allowed here" in log:
        return Finding(RAY)
    errors = re.findall(
        r"^(?:[\w.]+\.)?(\w*(?:Error|Exception|Value)\b: .*(?:\n\S.*\n  .*)?)", log, re.M
    )
    if errors and (missing := re.search(r"No module named '(\w+)", errors[-1])):
        return Finding(MODULE, missing[1])
    return Finding(
        NO_START, _tidy(errors[-1] if errors else "It exits or hangs before it listens.")
    )


def _tidy(text: str) -> str:
    """Without this machine's paths and ports, and any other host's name."""
    text = re.sub(r"http://127.0.0.1:\d+", "", text)
    text = re.sub(r"(?<![\w.])/[\w.-]+/[\w./-]*/", "", re.sub(r"\w+://\S+", "URL", text))
    return one_line(re.sub(r"host='[^']*'|(?<=host )\S+", "HOST", text), 230)
