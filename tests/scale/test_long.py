"""Long and large episodes, on a Temporal server with its default limits."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from perdure.journal.folder import FolderStore
from tests.recipe.test_dataset import MISTAKES
from tests.support.history import eventually
from tests.support.long import Archive, prompt, reads, stored

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


async def test_history_storage_and_reads_grow_linearly(client, temporal, model, home, monkeypatch):
    traffic, get = Counter(), FolderStore.get

    async def counted(store, key):
        data = await get(store, key)
        traffic.update(
            reads="/episodes/" in key, read_bytes=len(data or b"") * ("/episodes/" in key)
        )
        return data

    async def measure(turns):
        traffic.clear()
        model.script = lambda request: (model.requests.clear(), reads(turns, 5000)(request))[1]
        outcome = await client.episode({"environment": Archive}, prompt(800_000), id=f"t{turns}")
        assert outcome.reward == turns

        async def closed():
            found = [w async for w in temporal.list_workflows(f"PerdureRun='t{turns}'")]
            return all(w.close_time for w in found) and found

        runs = await eventually(closed)
        assert max(run.history_length for run in runs) < 2100
        history = sum(run.raw_info.history_size_bytes for run in runs)
        return {
            "history": history,
            "journal": stored(home / f"journal/t{turns}/episodes"),
            **traffic,
        }

    monkeypatch.setattr(FolderStore, "get", counted)
    short, long = await measure(100), await measure(500)

    assert short["reads"] > 0
    for what in short:
        assert long[what] <= 5.5 * short[what], what


async def test_a_5_mb_tool_result(client, model):
    model.script = reads(1, 5_000_000)
    outcome = await client.episode({"environment": Archive}, prompt())

    assert (outcome.reward, len(model.requests[1].results[0])) == (1, 5_000_000)


@pytest.mark.parametrize(
    "limit", ["line 1: it is over 32 MiB", "line 1: it opens more than 3,000,000"]
)
def test_input_past_a_limit_is_refused_in_bounded_memory(alone, limit):
    (alone.folder / "rows").write_bytes(MISTAKES[limit])
    command = [sys.executable, "-m", "perdure", "run", "counter", "--dataset", "rows", "-o", "out"]
    with subprocess.Popen(
        command, cwd=alone.folder, env=alone.env, stderr=subprocess.PIPE, text=True
    ) as run:
        said = run.stderr.read()
        _, status, usage = os.wait4(run.pid, 0)

    assert os.waitstatus_to_exitcode(status) == 2 and limit in said
    assert usage.ru_maxrss < 600 * 1024
