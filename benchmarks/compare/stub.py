"""The scripted model, a process of its own that speaks Chat Completions and Responses.

It has each episode add 1 to the counter on every call but the last, which is a plain answer.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from aiohttp import web

from benchmarks.compare.ledger import Call, Ledger

Json = dict[str, Any]
_TOOL_CALL = {"name": "increment_counter", "arguments": '{"count": 1}'}


class Stub:
    """The harness's handle on the process. With `slots`, further calls queue for one."""

    def __init__(self, calls: int, delay: float = 0, slots: int | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            settings = json.dumps([listener.fileno(), calls, delay, slots])
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, settings],
                cwd=Path(__file__).parents[2],
                pass_fds=[listener.fileno()],
            )

    def __enter__(self) -> Self:
        self._get("models")
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def ledger(self) -> Ledger:
        return Ledger([Call(**call) for call in self._get("ledger")])

    def first_call_after(self, moment: float) -> float | None:
        """Both times are time.monotonic(), which all processes share."""
        return self._get(f"first-call?after={moment}")

    def _get(self, route: str) -> Any:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/{route}", timeout=60) as reply:
            return json.load(reply)


def serve(listener: int, calls: int, delay: float, slots: int | None) -> None:
    routes, arrivals, ledger = web.RouteTableDef(), list[float](), list[Call]()
    slot = asyncio.Semaphore(slots) if slots else nullcontext()

    @routes.post("/v1/{api:chat/completions|responses}")
    async def answer(request: web.Request) -> web.Response:
        text = await request.text()
        body = json.loads(text)
        episode = int(re.findall(r"Episode (\d+)", text)[0])
        step = sum(
            item.get("role") == "tool" or item.get("type") == "function_call_output"
            for item in body.get("messages") or body["input"]
        )
        arrivals.append(time.monotonic())
        async with slot:
            began, answered = time.monotonic(), False
            try:
                await asyncio.sleep(delay)  # Cancelled if the caller hangs up.
                answered = True
            finally:
                ledger.append(Call(episode, step, began, time.monotonic(), answered))
        reply = _response if request.match_info["api"] == "responses" else _completion
        return web.json_response(reply(f"{episode}-{step}", last=step >= calls - 1))

    @routes.get("/v1/models")
    async def models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": "stub", "object": "model"}]})

    @routes.get("/v1/ledger")
    async def read_ledger(_: web.Request) -> web.Response:
        return web.json_response([asdict(call) for call in ledger])

    @routes.get("/v1/first-call")
    async def first_call(request: web.Request) -> web.Response:
        after = float(request.query["after"])
        return web.json_response(next((moment for moment in arrivals if moment > after), None))

    app = web.Application()
    app.add_routes(routes)
    sock = socket.socket(fileno=listener)
    web.run_app(app, sock=sock, backlog=4096, handler_cancellation=True, print=None)


def _completion(name: str, *, last: bool) -> Json:
    call = {"id": f"call-{name}", "type": "function", "function": _TOOL_CALL}
    message = {"content": "Done."} if last else {"content": None, "tool_calls": [call]}
    choice = {
        "index": 0,
        "message": {"role": "assistant", **message},
        "finish_reason": "stop" if last else "tool_calls",
    }
    return {
        "id": f"chat-{name}",
        "object": "chat.completion",
        "created": 1,
        "model": "stub",
        "choices": [choice],
        "usage": {"prompt_tokens": 10, "completion_tokens": 3, "total_tokens": 13},
    }


def _response(name: str, *, last: bool) -> Json:
    call = {"type": "function_call", "call_id": f"call-{name}", **_TOOL_CALL}
    text = {"type": "output_text", "text": "Done.", "annotations": []}
    message = {"type": "message", "role": "assistant", "content": [text]}
    return {
        "id": f"response-{name}",
        "object": "response",
        "created_at": 1,
        "model": "stub",
        "status": "completed",
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "output": [{"id": f"item-{name}", "status": "completed", **(message if last else call)}],
        "usage": {
            "input_tokens": 10,
            "output_tokens": 3,
            "total_tokens": 13,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))
