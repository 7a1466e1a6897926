"""Sandboxes that are each one container of a prebuilt image, through the podman command."""

import asyncio
import json
from asyncio.subprocess import DEVNULL, PIPE

import perdure


class PlainPodman(perdure.SandboxProvider):
    class Options(perdure.Options):
        flags: list[str] = []

    local = True

    async def create(self, label: perdure.SandboxLabel, spec: perdure.SandboxSpec, fetch) -> str:
        flags = [f"--label={key}={value}" for key, value in label.tags.items()]
        flags += [f"--env={key}={value}" for key, value in spec.main.env.items()]
        # An earlier attempt may have left one of this name, which nothing has used yet.
        flags += ["--detach", "--replace", f"--name={label.name}", *self.options.flags]
        await _must("run", *flags, "--entrypoint=sleep", "--", spec.main.image, "infinity")
        return label.name

    async def run(self, id, script, stdin, user, service, limit) -> perdure.ScriptResult:
        flags = ["--interactive", f"--user={user}"] if user else ["--interactive"]
        result = await _podman("exec", *flags, id, "sh", "-c", script, stdin=stdin)
        if result.status and not await _must("ps", "--quiet", f"--filter=name=^{id}$"):
            raise perdure.SandboxGone(id)
        return result._replace(output=result.output[:limit])

    async def find(self, owner: str | None) -> list[perdure.FoundSandbox]:
        listed = json.loads(await _must("ps", "--all", "--format=json"))
        found = ((c["Names"][0], perdure.SandboxLabel.read(c["Labels"] or {})) for c in listed)
        return [
            perdure.FoundSandbox(name, label)
            for name, label in found
            if label and owner in (None, label.owner)
        ]

    async def remove(self, id: str) -> None:
        await _must("rm", "--force", "--ignore", "--time=0", id)


async def _podman(*words: str, stdin: bytes = b"") -> perdure.ScriptResult:
    pipes = {"stdin": PIPE if stdin else DEVNULL, "stdout": PIPE, "stderr": PIPE}
    process = await asyncio.create_subprocess_exec("podman", *words, **pipes)
    output, errors = await process.communicate(stdin or None)
    return perdure.ScriptResult(process.returncode, output, errors.decode(errors="replace"))


async def _must(*words: str) -> bytes:
    if (result := await _podman(*words)).status:
        raise perdure.Transient(f"podman {words[0]} failed: {result.errors}")
    return result.output.strip()
