"""A stand-in for Gym's counter server, for faults that a real one cannot be made to show."""

import inspect
from collections import defaultdict
from uuid import uuid4

from aiohttp import web

from tests.support.served import Served
from tests.support.tasks import task

TOOLS = [
    {"type": "function", "name": name, "parameters": {"type": "object"}, "strict": False}
    for name in ("increment_counter", "get_counter_value")
]


def gym_task(*adds, **more):
    return task(*adds, **{"tools": TOOLS} | more)


def drop(request):
    request.transport.abort()
    return web.Response()


class StandIn(Served):
    """`after[route]` holds functions of the request, one for each call, that may replace its reply.

    `proxied`, it is as if behind a proxy that copies its headers, and `counts.clear()` is a restart.
    """

    def __init__(self, typed=False, echoes=True, proxied=False):
        super().__init__()
        self.proxied = proxied
        self.typed, self.echoes = typed, echoes
        self.counts, self.live, self.log = defaultdict(int), set(), []
        self.after, self.reverify_mode = defaultdict(list), "unknown"

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def recipe(self, **environment):
        return {"environment": {"type": "gym", "url": self.url, **environment}}

    def restart(self):
        self.stop()
        self.counts.clear()
        self.start()

    def sent(self, route):
        return [(session, body) for name, session, body in self.log if name == route]

    def add_routes(self, router):
        router.add_get("/{route:health|openapi.json|reverify_mode}", self._describe)
        router.add_post("/{route}", self._answer)

    async def _start(self, port):
        await super()._start(port)
        server = self._runner.server
        make_request = server.request_factory

        def as_uvicorn(message, payload, protocol, *rest):
            if message.method == "UNKNOWN" and not self.proxied:
                protocol.transport.write(b"HTTP/1.1 400 \r\n\r\nInvalid HTTP request received.")
            return make_request(message, payload, protocol, *rest)

        server.request_factory = as_uvicorn

    async def _describe(self, request):
        if request.path == "/reverify_mode":
            return web.json_response(self.reverify_mode, headers={"Server": "uvicorn"})
        schema = "#/ResourcesSeedSessionRequest" if self.typed else "#/Own"
        seed = {"post": {"requestBody": schema}}
        return web.json_response(
            {"paths": {"/seed_session": seed, "/verify": {}, "/close_session": {}}}
        )

    async def _answer(self, request):
        route, body = request.match_info["route"], await request.json()
        session = request.cookies.get("session") or uuid4().hex
        if self.echoes and route == "seed_session":
            session = body.get("resources_session_id", session)
        self.log.append((route, session, body))
        reply = self._do(route, session, body)
        if self.after[route] and (meddle := self.after[route].pop(0)):
            other = meddle(request)
            other = await other if inspect.isawaitable(other) else other
            reply = reply if other is None else other
        reply = web.json_response(reply) if isinstance(reply, dict) else reply
        reply.set_cookie("session", session)
        return reply

    def _do(self, route, session, body):
        match route:
            case "seed_session":
                task = body.get("task_data", body) if self.echoes else body
                self.counts.setdefault(session, task.get("initial_count", 0))
                self.live.add(session)
                return {k: body[k] for k in ("resources_session_id",) if k in body and self.echoes}
            case "increment_counter":
                self.counts[session] += body["count"]
                return {"success": True}
            case "get_counter_value":
                return {"count": self.counts[session]}
            case "verify":
                return body | {"reward": float(self.counts[session] == body["expected_count"])}
            case "close_session":
                self.live -= {session, body["resources_session_id"]}
                return {}
            case "aggregate_metrics":
                return {"agent_metrics": {"rows": len(body["verify_responses"])}}
        return web.json_response({"detail": "Not Found"}, status=404)
