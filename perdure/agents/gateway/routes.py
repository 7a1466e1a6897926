"""The gateway's HTTP side."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from perdure.agents.gateway import mcp, relay, streams
from perdure.agents.gateway.calls import HISTORY, Route
from perdure.agents.gateway.session import AgentFinished, GatewaySession
from perdure.core.errors import Fault, Permanent
from perdure.core.http import TooLarge, read_object
from perdure.core.text import parse_json
from perdure.core.types import Json

MAX_REQUEST = 64 * 1024 * 1024
Find: TypeAlias = Callable[[str], Awaitable[GatewaySession | None]]
_DESK = web.RequestKey("desk", GatewaySession)
_ANY_MODEL = "perdure"


def application(find: Find) -> web.Application:
    app = web.Application(middlewares=[web.middleware(partial(_guard, find))])
    # Gym's agents send no key to their model server, but do pass their rollout's id on.
    for prefix in ("", "/ng-rollout/{token}", "/ng-rollout/{token}/training-token-capture"):
        app.router.add_get(f"{prefix}/v1/models", _models)
        app.router.add_post(f"{prefix}/v1/chat/completions", partial(_model, "chat"))
        app.router.add_post(f"{prefix}/v1/responses", partial(_model, "responses"))
    app.router.add_post("/tools/{name:.*}", _tool)
    app.router.add_post("/mcp", _mcp)
    return app


class _Malformed(Exception):
    pass


async def _guard(find: Find, request: web.Request, handler: Handler) -> web.StreamResponse:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    token = request.match_info.get("token") or bearer.strip() * (scheme.lower() == "bearer")
    if not (desk := await find(token)):
        return _error(401, "This token is wrong, or its attempt is over.", "invalid_api_key")
    request[_DESK] = desk
    try:
        return await handler(request)
    except web.HTTPException as error:
        return _error(error.status, f"The gateway does not serve that: {error.reason}.", "no_route")
    except TooLarge as error:
        return _error(413, str(error), "request_too_large")
    except _Malformed as error:
        return _error(400, f"In this request, {error}.", "invalid_request")
    except AgentFinished as ending:
        return _error(400, f"The agent's turn is over: {ending}.", str(ending))
    except Permanent as fault:
        return _error(400, str(fault), fault.kind)
    except Fault as fault:
        return _error(502, str(fault), fault.kind, "server_error")


async def _models(request: web.Request) -> web.Response:
    name = request[_DESK].plan.recipe.model.name or _ANY_MODEL
    model = {"id": name, "object": "model", "created": 0, "owned_by": "perdure"}
    return web.json_response({"object": "list", "data": [model]})


async def _model(api: Route, request: web.Request) -> web.StreamResponse:
    desk, body = request[_DESK], await _body(request)
    history = body.get(HISTORY[api])
    listed = isinstance(history, list) and history and all(isinstance(m, dict) for m in history)
    if not (listed or (api == "responses" and isinstance(history, str))):
        raise _Malformed(f"`{HISTORY[api]}` should be a list of one or more objects")
    if body.get("background"):
        raise _Malformed("`background` is not supported: each call waits for its reply")
    async with desk.answering(api, body) as answer:
        if answer.termination and answer.reply:
            return await _send(request, web.json_response(answer.reply.raw, status=400))
        reply = relay.inward(desk.plan, api, body, answer)
        if not body.get("stream"):
            return await _send(request, web.json_response(reply))
        events = streams.events(api, body, reply)
        return await _send(request, web.Response(body=events, content_type="text/event-stream"))


async def _tool(request: web.Request) -> web.StreamResponse:
    desk, name = request[_DESK], request.match_info["name"]
    arguments = await _body(request) if request.body_exists else {}
    async with desk.answering("tool", {"name": name, "arguments": arguments}) as result:
        output, status, kind = result.items[0]["output"], 200, "text/plain"
        if result.agent and result.agent["invalid"]:
            status = 422 if any(tool.get("name") == name for tool in desk.tools) else 404
        text = output if isinstance(output, str) else json.dumps(output)
        with suppress(ValueError):
            parse_json(text)
            kind = "application/json"
        return await _send(request, web.Response(text=text, status=status, content_type=kind))


async def _mcp(request: web.Request) -> web.StreamResponse:
    desk, message = request[_DESK], await _body(request)
    if not {"id", "method"} <= message.keys():
        return web.Response(status=202)
    if not (call := mcp.tool_call(message)):
        return web.json_response(mcp.answer(message, desk.tools))
    async with desk.answering("tool", call) as result:
        invalid = bool(result.agent and result.agent["invalid"])
        reply = mcp.tool_result(message, result.items[0]["output"], invalid)
        return await _send(request, web.json_response(reply))


async def _send(request: web.Request, response: web.Response) -> web.Response:
    """Returns once the kernel has all of it, and so would deliver it even if we died."""
    transport = request.transport
    if not transport or transport.is_closing():
        raise asyncio.CancelledError
    await response.prepare(request)
    await response.write_eof()
    pause = 0.0
    try:
        while not transport.is_closing() and transport.get_write_buffer_size():
            await asyncio.sleep(pause)
            pause = min(pause + 0.001, 0.05)
    except asyncio.CancelledError:
        # A caller may hang up the moment that it has its reply.
        if pause > 0.001:
            raise
    return response


async def _body(request: web.Request) -> Json:
    try:
        return await read_object(request, MAX_REQUEST)
    except ValueError as error:
        raise _Malformed(str(error)) from None


def _error(status: int, *about: str) -> web.Response:
    return web.json_response(relay.error(*about), status=status)
