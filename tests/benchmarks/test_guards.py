"""What keeps the comparison honest and off the network."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.compare.contenders import Gym, Inspect
from benchmarks.compare.work import Work

pytestmark = pytest.mark.slow
ORPHAN = """
import os, pathlib, time
if os.fork() == 0:
    os.setsid()
    while time.process_time() < 0.5:
        pass
    pathlib.Path("pid").write_text(str(os.getpid()))
    pathlib.Path("spent").touch()
    time.sleep(60)
"""
HARNESS = """
import pathlib, sys
from benchmarks.compare.family import Family
with Family(pathlib.Path(sys.argv[1])) as family:
    family.start("parent", sys.executable, "-c", sys.argv[2])
    family.until((family.folder / "spent").exists)
print(family.cpu_seconds)
"""


def test_an_orphan_in_its_own_session_is_counted_and_ended(tmp_path):
    # In a process of its own, because a Family adopts the orphans of whoever makes it.
    command = [sys.executable, "-c", HARNESS, tmp_path, ORPHAN]
    cpu_seconds = float(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert cpu_seconds >= 0.5
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("peer", [Gym(), Inspect()])
def test_a_peer_is_refused_outside_the_namespace(peer):
    # With no family to start a process in, a broken guard could not start the peer either.
    with pytest.raises(SystemExit, match="private namespace"):
        peer.start(None, Work(1, 1, 0, 1), "unused")


def test_an_episode_counts_once_and_only_if_it_scored_1(tmp_path):
    rows = [{"_ng_task_index": n, "reward": r} for n, r in [(0, 1.0), (0, 1.0), (1, 0.0), (2, 1.0)]]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/rollouts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert Gym().right(tmp_path) == 2
