"""Forks `perdure` commands from a Python that has already done their imports.

The imports take far longer than most commands. A forked command is still a real process, with its
own folder, variables, output and exit status.
"""

import atexit
import gc
import itertools
import json
import os
import random
import runpy
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

# Python, OpenSSL and the C library read these once, so a command that changes one starts cold.
READ_AT_START = ("PYTHON", "SSL_", "LANG", "LC_", "LD_", "TZ", "TMPDIR")
# Few commands use these packages, which are slow to import.
OPTIONAL = ("e2b", "opensandbox", "minisweagent", "desktop_env")


class Forks:
    """Starts commands from two warm processes in turn.

    Each has its own hash seed, so a command that resumes a run orders its sets differently from
    the one that began it, as it would for a user.
    """

    def __init__(self, env):
        self._env = env
        self._parents = [_Parent(env), _Parent(env)]
        self._turns = itertools.cycle(self._parents)

    def suits(self, program, env):
        if program[0] != sys.executable or program[1] == "-c":
            return False
        changed = {name for name, _ in self._env.items() ^ env.items()}
        return not any(name.startswith(READ_AT_START) for name in changed)

    def start(self, command, cwd, env, log):
        """Run `python -m MODULE ...` or `python SCRIPT ...`, with its output going to `log`."""
        parent = next(self._turns)
        env = {name: os.fspath(value) for name, value in env.items()}
        order = {"arguments": command[1:], "cwd": str(Path(cwd).resolve()), "env": env, "log": log}
        return Forked(parent, parent.ask(order), command)

    def close(self):
        for parent in self._parents:
            parent.close()


class Forked:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, parent, pid, args):
        self._parent, self.pid, self.args = parent, pid, args
        self._polling, self.returncode = threading.Lock(), None

    def poll(self):
        with self._polling:
            if self.returncode is None:
                self.returncode = self._parent.ask({"poll": self.pid})
            return self.returncode

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        # Only `poll` reaps the process, so its id cannot have passed to another.
        if self.poll() is None:
            os.kill(self.pid, number)


class _Parent:
    """A warm process, which starts when it is first needed."""

    def __init__(self, env):
        self._env, self._lock, self._popen = env, threading.Lock(), None

    def ask(self, order):
        with self._lock:
            if not self._popen:
                self._start()
            self._line.write(json.dumps(order) + "\n")
            self._line.flush()
            answer = self._line.readline()
        assert answer, f"The warm process died:\n{Path(self._log.name).read_text()}"
        return json.loads(answer)

    def close(self):
        if self._popen:
            self._popen.kill()
            self._popen.wait()

    def _start(self):
        ours, theirs = socket.socketpair()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        with ours, theirs:
            self._line = ours.makefile("rw")
            self._popen = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                env=self._env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )


class _PerProcess(BaseException):
    """A module of Perdure's asked, as it was imported, for something that differs by process."""


def _refused_to_perdure(function):
    def guarded(*arguments, **keywords):
        frame = sys._getframe(1)
        while (package := frame.f_globals.get("__name__", "").split(".")[0]) != "perdure":
            if package not in sys.stdlib_module_names or frame.f_code.co_name == "<module>":
                return function(*arguments, **keywords)
            frame = frame.f_back
        raise _PerProcess

    return guarded


def _modules(folder, package):
    for path in sorted(folder.iterdir()):
        if (path / "__init__.py").exists():
            yield from _modules(path, f"{package}.{path.name}")
        elif path.suffix == ".py" and not path.name.startswith("__"):
            yield f"{package}.{path.stem}"


def _preload():
    """Import each module of Perdure's that comes out the same in every process.

    A module that draws random bytes or reads a variable is stopped there. Python then forgets it
    and the modules that were importing it, so each command imports those for itself.
    """
    per_process = [
        (atexit, "register"),
        (os, "getcwd"),
        (os, "getpid"),
        (os, "urandom"),
        (random, "_urandom"),
        (type(os.environ), "__getitem__"),
    ]
    sys.modules.update(dict.fromkeys(OPTIONAL))
    with ExitStack() as stack:
        for owner, name in per_process:
            guarded = _refused_to_perdure(getattr(owner, name))
            stack.enter_context(patch.object(owner, name, guarded))
        for module in _modules(Path(import_module("perdure").__file__).parent, "perdure"):
            if not module.startswith("perdure.configs."):
                with suppress(_PerProcess, Exception):
                    import_module(module)
    for name in OPTIONAL:
        del sys.modules[name]
    # A fork keeps only one thread, so Temporal's runtime must not have started.
    tasks = Path("/proc/self/task")
    threads = len(list(tasks.iterdir())) if tasks.exists() else threading.active_count()
    assert threads == 1, "An import started a thread."
    gc.freeze()


def _serve(descriptor):
    """Answer orders until the tests end. In a forked child, return the order that it must run."""
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rw") as line:
        while text := line.readline():
            order = json.loads(text)
            if "poll" in order:
                ended, status = os.waitpid(order["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            elif not (answer := os.fork()):
                return order
            print(json.dumps(answer), file=line, flush=True)
    sys.exit()


def _become(arguments, cwd, env, log):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.close(output)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, cwd)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    _preload()
    gc.enable()
    _become(**_serve(int(sys.argv[1])))
