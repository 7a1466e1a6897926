"""Sandboxes from an OpenSandbox server, through its own SDK."""

import logging
import shlex
from datetime import timedelta
from itertools import count
from typing import Annotated
from urllib.parse import urlsplit

import httpx
from cachetools import TTLCache
from opensandbox import Sandbox, SandboxManager, exceptions
from opensandbox.config import ConnectionConfig
from opensandbox.models.execd import RunCommandOpts
from opensandbox.models.sandboxes import NetworkPolicy, NetworkRule, SandboxFilter

from perdure.core.plugins import MAY_CHANGE
from perdure.core.urls import proxy_for
from perdure.recipe.schema import Pool
from perdure.sandboxes.remote import Remote, Url
from perdure.sandboxes.sandbox import SandboxLabel
from perdure.sandboxes.spec import SandboxSpec

_STARTING = timedelta(minutes=10)
_ENDED = ("Stopping", "Terminated", "Failed")
# The SDK logs each error that it then raises.
logging.getLogger("opensandbox").setLevel(logging.CRITICAL)


class _Transport(httpx.AsyncBaseTransport):
    """A transport that, unlike the SDK's own, obeys HTTPS_PROXY and never retries."""

    def __init__(self) -> None:
        self._clients: dict[str | None, httpx.AsyncClient] = {}

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if (proxy := proxy_for(str(request.url))) not in self._clients:
            self._clients[proxy] = httpx.AsyncClient(
                limits=httpx.Limits(max_connections=None),
                verify=httpx.create_ssl_context(),
                proxy=proxy,
                trust_env=False,
            )
        return await self._clients[proxy].send(request, stream=True)

    async def close_clients(self) -> None:
        for client in self._clients.values():
            await client.aclose()


class OpenSandbox(Remote):
    KEY = "OPEN_SANDBOX_API_KEY"

    class Options(Remote.Options):
        url: Annotated[Url, MAY_CHANGE]

    options: Options

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._connected: TTLCache[str, Sandbox] = TTLCache(4096, ttl=600)
        self._expiry, self._transport = timedelta(seconds=self.options.expiry), _Transport()
        self._config = ConnectionConfig(
            domain=self.options.url,
            # A sandbox's own address comes back with no scheme.
            protocol=urlsplit(self.options.url).scheme,
            api_key=self._key or None,
            request_timeout=timedelta(minutes=5),
            transport=self._transport,
            disable_metrics=True,
        )

    async def aclose(self) -> None:
        await super().aclose()
        await self._transport.close_clients()

    def _status(self, error: Exception) -> int | None:
        if isinstance(error, exceptions.SandboxApiException):
            return error.status_code or 500
        if isinstance(error, exceptions.InvalidArgumentException):
            return 400
        return 500 if isinstance(error, exceptions.SandboxReadyTimeoutException) else None

    async def _create(self, label: SandboxLabel, spec: SandboxSpec, image: str) -> str:
        main = spec.main
        wanted = {
            "cpu": main.cpus and f"{main.cpus:g}",
            "memory": main.memory_mb and f"{main.memory_mb}Mi",
            "gpu": spec.gpus and str(spec.gpus),
        }
        rules = [NetworkRule(action="allow", target=host) for host in spec.allowed_hosts]
        policy = NetworkPolicy(defaultAction="deny", egress=rules)
        sandbox = await Sandbox.create(
            image,
            timeout=self._expiry,
            ready_timeout=_STARTING,
            metadata=label.tags,
            env=main.env,
            resource={key: value for key, value in wanted.items() if value} or None,
            network_policy=None if spec.network == "public" else policy,
            connection_config=self._config,
        )
        self._connected[sandbox.id] = sandbox
        return sandbox.id

    async def _run(self, id: str, line: str, user: str | None) -> tuple[str, str]:
        uid = gid = 0 if user == "root" else None
        if user and user != "root":
            name = shlex.quote(user)
            ids = (await self._run(id, f"echo $(id -u {name}) $(id -g {name})", None))[0].split()
            uid, gid = map(int, ids or [user, user])
        options = RunCommandOpts(uid=uid, gid=gid)
        logs = (await (await self._sandbox(id)).commands.run(line, opts=options)).logs
        output, errors = ("\n".join(m.text for m in each) for each in (logs.stdout, logs.stderr))
        return output, errors

    async def _write(self, id: str, path: str, data: bytes) -> None:
        await (await self._sandbox(id)).files.write_file(path, data)

    async def _renew(self, id: str) -> None:
        manager = await SandboxManager.create(self._config)
        if (await manager.get_sandbox_info(id)).status.state in _ENDED:
            raise exceptions.SandboxApiException("It has ended.", status_code=404)
        await manager.renew_sandbox(id, self._expiry)

    async def _list(self, tags: dict[str, str]) -> dict[str, dict[str, str]]:
        manager = await SandboxManager.create(self._config)
        found: dict[str, dict[str, str]] = {}
        for number in count(1):
            page = await manager.list_sandbox_infos(SandboxFilter(metadata=tags, page=number))
            live = (info for info in page.sandbox_infos if info.status.state not in _ENDED)
            found |= {info.id: info.metadata or {} for info in live}
            if not page.pagination.has_next_page:
                break
        return found

    async def _kill(self, id: str) -> None:
        await (await SandboxManager.create(self._config)).kill_sandbox(id)

    async def _sandbox(self, id: str) -> Sandbox:
        if not (sandbox := self._connected.get(id)):
            await self._renew(id)
            sandbox = self._connected[id] = await Sandbox.connect(id, self._config)
        return sandbox
