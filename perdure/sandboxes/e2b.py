"""Sandboxes from E2B, or from a server that speaks its protocol, through E2B's own SDK."""

import math
from typing import Annotated, Any

import e2b
from cachetools import TTLCache

from perdure.core.plugins import MAY_CHANGE
from perdure.recipe.schema import Pool
from perdure.sandboxes.remote import Remote, Url
from perdure.sandboxes.sandbox import SandboxLabel
from perdure.sandboxes.spec import SandboxSpec

_STATUSES: dict[type[Exception], int] = {
    e2b.AuthenticationException: 401,
    e2b.NotFoundException: 404,
    e2b.RateLimitException: 429,
    e2b.InvalidArgumentException: 400,
}
_RECENT = hasattr(e2b, "ServiceBusyException")
"""Version 2.46, which older servers need, lacks that exception, retries and sandbox sizes."""
if _RECENT:
    _STATUSES[e2b.ServiceBusyException] = 503


class E2B(Remote):
    KEY = "E2B_API_KEY"

    class Options(Remote.Options):
        sandbox_url: Annotated[Url | None, MAY_CHANGE] = None
        domain: Annotated[str | None, MAY_CHANGE] = None

    options: Options

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._connected: TTLCache[str, e2b.AsyncSandbox] = TTLCache(4096, ttl=600)
        self._expiry = math.ceil(self.options.expiry)

    @property
    def _settings(self) -> dict[str, Any]:
        pool = self.options
        given = {"api_url": pool.url, "sandbox_url": pool.sandbox_url, "domain": pool.domain}
        return (
            {"api_key": self._key}
            | ({"retries": 0} if _RECENT else {})
            | {k: v for k, v in given.items() if v}
        )

    def _status(self, error: Exception) -> int | None:
        if known := [status for kind, status in _STATUSES.items() if isinstance(error, kind)]:
            return known[0]
        if isinstance(error, e2b.SandboxException) and not isinstance(error, e2b.TimeoutException):
            return getattr(error, "status_code", None) or 500
        return None

    async def _create(self, label: SandboxLabel, spec: SandboxSpec, image: str) -> str:
        allowed = {"allow_out": list(spec.allowed_hosts), "deny_out": [e2b.ALL_TRAFFIC]}
        wanted: dict[str, Any] = {
            "cpu_count": _RECENT and spec.main.cpus and math.ceil(spec.main.cpus),
            "memory_mb": _RECENT and spec.main.memory_mb,
            "network": allowed if spec.network == "allowlist" else None,
        }
        sandbox = await e2b.AsyncSandbox.create(
            image,
            timeout=self._expiry,
            metadata=label.tags,
            envs=spec.main.env,
            allow_internet_access=spec.network != "no-network",
            **{key: value for key, value in wanted.items() if value},
            **self._settings,
        )
        self._connected[sandbox.sandbox_id] = sandbox
        return sandbox.sandbox_id

    async def _run(self, id: str, line: str, user: str | None) -> tuple[str, str]:
        if user and user.isdigit():
            user = (await self._run(id, f"id -nu {user}", None))[0].strip() or user
        commands = (await self._sandbox(id)).commands
        try:
            ran = await commands.run(line, user=user or "root", timeout=0)
        except e2b.CommandExitException as failed:
            return failed.stdout, failed.stderr
        return ran.stdout, ran.stderr

    async def _write(self, id: str, path: str, data: bytes) -> None:
        await (await self._sandbox(id)).files.write(path, data, user="root", request_timeout=600)

    async def _renew(self, id: str) -> None:
        await e2b.AsyncSandbox.set_timeout(id, self._expiry, **self._settings)

    async def _list(self, tags: dict[str, str]) -> dict[str, dict[str, str]]:
        pages = e2b.AsyncSandbox.list(e2b.SandboxQuery(metadata=tags), **self._settings)
        found: dict[str, dict[str, str]] = {}
        while pages.has_next:
            found |= {info.sandbox_id: info.metadata for info in await pages.next_items()}
        return found

    async def _kill(self, id: str) -> None:
        await e2b.AsyncSandbox.kill(id, **self._settings)

    async def _sandbox(self, id: str) -> e2b.AsyncSandbox:
        if not (sandbox := self._connected.get(id)):
            sandbox = await e2b.AsyncSandbox.connect(id, timeout=self._expiry, **self._settings)
            self._connected[id] = sandbox
        return sandbox
