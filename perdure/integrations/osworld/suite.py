"""The metric that runs a task's tests on code that the model wrote.

OSWorld does that on the machine that grades. Here it is done in the guest.
"""

import secrets
from pathlib import Path

from perdure.core.types import Json
from perdure.integrations.osworld.bench import Bench

TEST_SUITE = "check_python_file_by_test_suite"

_SECONDS = 600
_RUN = """
import os, runpy, sys
os.chdir(os.path.dirname(sys.argv[1])); sys.path.insert(0, os.getcwd())
given = runpy.run_path(sys.argv[1])[sys.argv[2]]()
score = min(max(given, 0), 1) if isinstance(given, (int, float)) else bool(given)
open(sys.argv[3], "w").write(str(float(score)))
"""


async def run_test_suite(bench: Bench, tests: str, options: Json) -> float:
    """Run the tests in the guest. As in OSWorld, tests that fail to load or raise give 0."""
    guest, there = bench.guest, Path(f"/tmp/perdure-{secrets.token_hex(8)}")
    for file in filter(Path.is_file, list(bench.folder.rglob("*"))):
        await guest.execute(
            ["mkdir", "-p", str((path := there / file.relative_to(bench.folder)).parent)]
        )
        await guest.upload(str(path), file.read_bytes())
    words = (
        there / Path(tests).relative_to(bench.folder),
        options.get("test_function_name", "test"),
        there / "score",
    )
    await guest.run_once(there.name, ["python", "-c", _RUN, *map(str, words)], _SECONDS)
    return float(await guest.file(f"{there}/score") or 0)
