"""What durability costs a command, and a long episode. Run after `make test-sandboxes`."""

import asyncio
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

import perdure
from deploy.podman import BASE, Podman
from perdure.core.types import EpisodeId
from perdure.recipe.schema import Pool
from perdure.sandboxes import commands
from perdure.sandboxes.containers import Containers
from perdure.sandboxes.engine import Engine
from perdure.sandboxes.sandbox import Sandbox, SandboxLabel
from perdure.sandboxes.spec import MAIN, SandboxSpec, Service
from tests.sandboxes import peers
from tests.support.folders import write_task
from tests.support.model import ScriptedModel, types

STEPS = 500


async def timed(work: Awaitable[object]) -> float:
    began = time.monotonic()
    await work
    return time.monotonic() - began


async def one_command() -> None:
    provider, engine = Containers(Pool(engine="podman")), Engine("podman")
    label = SandboxLabel.of(EpisodeId("bench", 0, 0), "")
    box = Sandbox(provider, await provider.create(label, SandboxSpec({MAIN: Service(BASE)}), None))
    await commands.prepare(box)
    bare, once = [], []
    for n in range(60):
        bare.append(await timed(engine("exec", f"{box.id}.{MAIN}", "bash", "-c", "echo hi")))
        once.append(await timed(commands.run_once(box, commands.Command(str(n), "echo hi", 30))))
    print(
        f"podman exec {statistics.median(bare):.3f} s, exactly once {statistics.median(once):.3f} s"
    )

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    floods = [commands.Command(f"flood-{n}", "yes | head -c 1000000000", 900) for n in range(50)]
    results = await asyncio.gather(*(commands.run_once(box, flood) for flood in floods))
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    dropped = sum(result.dropped for result in results) / 1e9
    print(f"50 floods at once: {dropped:.1f} GB dropped, and the worker grew by {grown:.0f} MiB")
    await provider.remove(box.id)


async def long_episode(folder: Path) -> None:
    with ScriptedModel(types(*(f"echo {n}" for n in range(STEPS - 1)))) as model:
        settings = {"environment_class": "docker", "executable": "podman", "image": BASE}
        ending = await asyncio.to_thread(peers.mini, model.url, "Do t.\n", folder, **settings)
        print(f"mini-SWE-agent: {ending['seconds']:.0f} s, {len(model.requests)} calls")
        model.requests.clear()
        async with perdure.connect(home=folder / "home", model_url=model.url) as client:
            recipe = {"extends": "terminal-bench-4", "dataset": write_task(folder / "t")}
            seconds = await timed(client.episode(recipe, {"task_name": "t"}))
        print(f"Perdure: {seconds:.0f} s, {len(model.requests)} calls")


if __name__ == "__main__":
    with Podman(offline=True) as podman, tempfile.TemporaryDirectory() as folder:
        os.environ.update(podman.settings)
        asyncio.run(one_command())
        asyncio.run(long_episode(Path(folder)))
