"""The gateway's HTTP side."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from aiohttp import web
from aiohttp.typedefs import Handler

from perdure.agents.gateway import mcp, relay
from perdure.agents.gateway.calls import TOOL
from perdure.agents.gateway.session import AgentFinished, GatewaySession
from perdure.core.errors import Fault, Permanent
from perdure.core.http import read_object
from perdure.core.registry import MODEL_APIS
from perdure.core.text import parse_json
from perdure.core.types import Json
from perdure.models.api import api_of
from perdure.recipe.schema import ModelSpec

MAX_REQUEST = 64 * 1024 * 1024
Find: TypeAlias = Callable[[str], Awaitable[GatewaySession | None]]
_SESSION = web.RequestKey("session", GatewaySession)
_ANY_MODEL = "perdure"


def application(find: Find) -> web.Application:
    app = web.Application(middlewares=[web.middleware(partial(_guard, find))])
    # Gym's agents send no key to their model server, but do pass their rollout's id on.
    for prefix in ("", "/ng-rollout/{token}", "/ng-rollout/{token}/training-token-capture"):
        app.router.add_get(f"{prefix}/v1/models", _models)
        app.router.add_post(f"{prefix}/v1/{{path:.+}}", _model)
    app.router.add_post("/tools/{name:.*}", _tool)
    app.router.add_post("/mcp", _mcp)
    return app


class _Malformed(Exception):
    pass


async def _guard(find: Find, request: web.Request, handler: Handler) -> web.StreamResponse:
    if not (session := await find(_token(request))):
        return _error(
            request, 401, "This token is wrong, or its session is over.", "invalid_api_key"
        )
    request[_SESSION] = session
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        said = f"The body is over {MAX_REQUEST >> 20} MiB, the limit."
        return _error(request, 413, said, "request_too_large")
    except web.HTTPException as error:
        return _error(
            request, error.status, f"The gateway does not serve that: {error.reason}.", "no_route"
        )
    except _Malformed as error:
        return _error(request, 400, f"In this request, {error}.", "invalid_request")
    except AgentFinished as ending:
        return _error(request, 400, f"The agent's turn is over: {ending}.", str(ending))
    except Permanent as fault:
        return _error(request, 400, str(fault), fault.kind)
    except Fault as fault:
        return _error(request, 502, str(fault), fault.kind, "server_error")


def _token(request: web.Request) -> str:
    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return request.match_info.get("token") or bearer.strip()
    headers = {api.key_header for api in MODEL_APIS.known()} - {"Authorization"}
    given = (request.match_info.get("token"), *map(request.headers.get, sorted(headers)))
    return next(filter(None, given), "")


def _api_name(request: web.Request) -> str | None:
    apis = request[_SESSION].apis if _SESSION in request else {}
    return next(
        (name for name, api in apis.items() if api.path == request.match_info.get("path")), None
    )


async def _models(request: web.Request) -> web.Response:
    name = request[_SESSION].plan.recipe.model.name or _ANY_MODEL
    model = {"id": name, "object": "model", "created": 0, "owned_by": "perdure"}
    return web.json_response({"object": "list", "data": [model]})


async def _model(request: web.Request) -> web.StreamResponse:
    if not (name := _api_name(request)):
        raise web.HTTPNotFound
    session, body = request[_SESSION], await _body(request)
    api = session.apis[name]
    try:
        api.check_request(body)
        if body.get("stream") and not api.stream_fields:
            raise ValueError("`stream` is not supported")
    except ValueError as error:
        raise _Malformed(str(error)) from None
    async with session.answering(name, body) as answer:
        if answer.action.termination and answer.reply:
            return await _send(request, web.json_response(answer.reply.raw, status=400))
        reply = relay.inward(session.plan, name, body, answer)
        if not body.get("stream"):
            return await _send(request, web.json_response(reply))
        events = "".join(api.events(body, reply)).encode()
        return await _send(request, web.Response(body=events, content_type="text/event-stream"))


async def _tool(request: web.Request) -> web.StreamResponse:
    session, name = request[_SESSION], request.match_info["name"]
    arguments = await _body(request) if request.body_exists else {}
    async with session.answering(TOOL, {"name": name, "arguments": arguments}) as result:
        output, status, kind = result.content, 200, "text/plain"
        if result.invalid:
            status = 422 if any(tool.get("name") == name for tool in session.tools) else 404
        text = output if isinstance(output, str) else json.dumps(output)
        with suppress(ValueError):
            parse_json(text)
            kind = "application/json"
        return await _send(request, web.Response(text=text, status=status, content_type=kind))


async def _mcp(request: web.Request) -> web.StreamResponse:
    session, message = request[_SESSION], await _body(request)
    if not {"id", "method"} <= message.keys():
        return web.Response(status=202)
    if not (call := mcp.tool_call(message)):
        return web.json_response(mcp.answer(message, session.tools))
    async with session.answering(TOOL, call) as result:
        reply = mcp.tool_result(message, result.content, result.invalid)
        return await _send(request, web.json_response(reply))


async def _send(request: web.Request, response: web.Response) -> web.Response:
    """Send the response, and wait until the kernel has all of it, so a crash cannot lose it."""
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


def _error(request: web.Request, status: int, *about: str) -> web.Response:
    api = request[_SESSION].apis[name] if (name := _api_name(request)) else api_of(ModelSpec())
    return web.json_response(api.error(*about), status=status)
