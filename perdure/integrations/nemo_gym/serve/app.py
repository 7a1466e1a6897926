"""The HTTP side of `perdure serve`."""

import hmac
import os
import re
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from perdure.client.validate import row_checker
from perdure.core import strict_json
from perdure.core.errors import Fault
from perdure.core.http import read_object
from perdure.core.log import log
from perdure.core.text import redact
from perdure.core.types import Json
from perdure.integrations.nemo_gym.metrics import ask
from perdure.integrations.nemo_gym.routing import routing_of, urls
from perdure.integrations.nemo_gym.serve.episodes import Episodes
from perdure.integrations.nemo_gym.serve.protocol import Aggregate, RunRequest, head_config
from perdure.integrations.nemo_gym.server import GymServers
from perdure.recipe.json_rows import MAX_ROW
from perdure.recipe.schema import Recipe
from perdure.results.metrics import metrics_of_rows, with_server

MAX_METRICS_BODY = 8 * MAX_ROW
_HEALTH = ("/", "/health", "/healthz", "/livez", "/readyz")


@dataclass(frozen=True)
class Options:
    host: str
    port: int
    scope: str
    agent_names: list[str]
    max_waiting: int


class Routes:
    def __init__(
        self, recipe: Recipe, episodes: Episodes, servers: GymServers, options: Options
    ) -> None:
        self._recipe, self._episodes, self._servers = recipe, episodes, servers
        self._options, self._check_row = options, row_checker(recipe)
        self._open = 0

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_guard])
        app.add_routes(web.get(path, self._health) for path in _HEALTH)
        app.router.add_get("/global_config_dict_yaml", self._config)
        for prefix in ("", "/ng-rollout/{capture}"):
            app.router.add_post(f"{prefix}/run", self._run)
        app.router.add_post("/aggregate_metrics", self._aggregate)
        return app

    async def _health(self, _: web.Request) -> web.Response:
        return _reply({"status": "ok"})

    async def _config(self, request: web.Request) -> web.Response:
        """Give the collector its configuration, with the address that it has just used."""
        names = [*routing_of(self._recipe).routes, *self._options.agent_names]
        try:
            host, port = request.url.host_subcomponent or "", request.url.port or 80
        except ValueError as error:
            raise _error(web.HTTPBadRequest, f"The Host header: {error}") from None
        return _reply(head_config(host, port, names))

    async def _run(self, request: web.Request) -> web.Response:
        try:
            asked = RunRequest.parse(await _body(request, MAX_ROW), self._check_row)
        except ValueError as error:
            raise _unprocessable(error) from None
        if self._open >= self._recipe.concurrency + self._options.max_waiting:
            cause = "Too many requests are waiting. Send fewer at once, or raise --max-waiting."
            return _reply(asked.refusal(cause))
        self._open += 1
        try:
            return _reply(await self._episodes.answer(asked))
        except Exception as error:  # A 500 would end the whole collection.
            log.error("an episode could not be played", cause=error)
            return _reply(asked.refusal(redact(str(error))))
        finally:
            self._open -= 1

    async def _aggregate(self, request: web.Request) -> web.Response:
        recipe = self._recipe
        try:
            Aggregate.model_validate(body := await _body(request, MAX_METRICS_BODY))
        except ValueError as error:
            raise _unprocessable(error) from None
        rows = body["verify_responses"]
        own = metrics_of_rows(rows)
        if urls(routing_of(recipe)) and not recipe.skip_verification:
            try:
                scored = [row for row in rows if not row.get("_ng_failure_class")]
                if len(by_route := await ask(self._servers, recipe, scored)) == 1:
                    return _reply(with_server(own, by_route.popitem()[1]))
            except (Fault, ValueError) as error:
                log.warning("these metrics lack the server's own figures", cause=error)
        return _reply(own)


def _reply(body: object) -> web.Response:
    return web.json_response(body, dumps=strict_json.dumps)


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Any web page may post to a loopback port, but its browser says where it is from.
    if "Origin" in request.headers:
        raise _error(web.HTTPForbidden, "Requests from a browser's pages are not served.")
    if (token := os.environ.get("PERDURE_SERVE_TOKEN", "").strip()) and request.path not in _HEALTH:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        right = hmac.compare_digest(os.fsencode(given.strip()), os.fsencode(token))
        if scheme.lower() != "bearer" or not right:
            problem = "Send PERDURE_SERVE_TOKEN as `Authorization: Bearer TOKEN`."
            raise _error(web.HTTPUnauthorized, problem, headers={"WWW-Authenticate": "Bearer"})
    return await handler(request)


async def _body(request: web.Request, most: int) -> Json:
    """Read a JSON object of up to `most` bytes. Raise ValueError if it is not one."""
    try:
        return await read_object(request, most)
    except web.HTTPRequestEntityTooLarge:
        said = f"The body is over {most >> 20} MiB, the limit."
        sizes = {"max_size": most, "actual_size": request.content_length or most}
        raise _error(web.HTTPRequestEntityTooLarge, said, **sizes) from None


def _unprocessable(error: ValueError) -> web.HTTPException:
    """Make a 422 reply in FastAPI's form, which is what Gym's own servers send."""
    if isinstance(error, ValidationError):
        problems = [(e["loc"], e["msg"]) for e in error.errors()[:20]]
    else:
        field = re.match(r"[a-z]+_[\w.\[\]]+", str(error))
        problems = [(tuple(re.findall(r"\w+", field[0])) if field else (), str(error))]
    detail = [{"type": "value_error", "loc": ["body", *loc], "msg": msg} for loc, msg in problems]
    return _error(web.HTTPUnprocessableEntity, detail)


def _error(kind: type[web.HTTPException], detail: Any, **more: Any) -> web.HTTPException:
    return kind(text=strict_json.dumps({"detail": detail}), content_type="application/json", **more)
