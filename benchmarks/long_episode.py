"""Time and storage of one long or large episode, each in a new home."""

import asyncio
import tempfile
import time
from pathlib import Path

import perdure
from tests.support.long import Archive, prompt, reads, stored
from tests.support.model import ScriptedModel


async def measure(turns: int, size: int) -> str:
    with tempfile.TemporaryDirectory() as folder, ScriptedModel(reads(turns, size)) as model:
        home, began = Path(folder), time.monotonic()
        async with perdure.connect(home=home, model_url=model.url) as client:
            outcome = await client.episode({"environment": Archive}, prompt())
        seconds = time.monotonic() - began
        assert isinstance(outcome, perdure.Scored) and outcome.reward == turns, outcome
        sizes = ", ".join(f"{p} {stored(home / p) / 1e6:.1f} MB" for p in ("journal", "temporal"))
        return f"{turns} turns of {size:,} bytes: {seconds:.1f} s, {sizes}"


if __name__ == "__main__":
    for case in ((100, 1000), (1000, 1000), (1, 5_000_000)):
        print(asyncio.run(measure(*case)))
