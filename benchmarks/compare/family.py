"""Every process that a contender starts: what they cost together, and how they all end."""

import ctypes
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import psutil

T = TypeVar("T")
_PR_SET_CHILD_SUBREAPER = 36


class Failed(Exception):
    """A contender did not do its work, so it gets no figures."""


class Family:
    """All descendants of this process but the children that it had already, such as the model."""

    def __init__(self, folder: Path, patience: float = 900) -> None:
        # Orphans come to this process and not to init, so their CPU time is counted here too.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.folder = folder
        self.peak_rss = self.peak_pss = 0
        self._strangers = set(psutil.Process().children(recursive=True))
        self._started: list[subprocess.Popen[bytes]] = []
        self._cpu_before = _reaped_cpu()
        self._deadline, self._next_sample = time.monotonic() + patience, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.cpu_seconds = _reaped_cpu() - self._cpu_before

    def start(self, name: str, *command: object, **env: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._started.append(process)
        return process

    def output(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def until(self, condition: Callable[[], T | None]) -> T:
        """Wait for something, sampling memory meanwhile."""
        while not (found := condition()):
            if time.monotonic() > self._deadline:
                raise Failed("it ran out of time")
            for process in self._started:
                if process.poll():
                    raise Failed(f"a process exited with status {process.returncode}")
            if time.monotonic() > self._next_sample:
                self._sample()
            time.sleep(0.02)
        return found

    def kill(self) -> None:
        while members := self._members():
            # Stopping all of them first lets none react to the death of another.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for member in members:
                    with suppress(psutil.NoSuchProcess):
                        member.send_signal(number)
            while self._started:
                self._started.pop().wait()
            for member in members:
                with suppress(ChildProcessError):
                    os.waitpid(member.pid, 0)
        self._started.clear()

    def _members(self) -> list[psutil.Process]:
        return [p for p in psutil.Process().children(recursive=True) if p not in self._strangers]

    def _sample(self) -> None:
        sizes = []
        for member in self._members():
            with suppress(psutil.Error):
                sizes.append(member.memory_full_info())
        self.peak_rss = max(self.peak_rss, sum(size.rss for size in sizes))
        self.peak_pss = max(self.peak_pss, sum(size.pss for size in sizes))
        self._next_sample = time.monotonic() + 1


def _reaped_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
