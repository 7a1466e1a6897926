"""NeMo Gym's own servers, from the environment that `make test-interop` installs. Never with Ray."""

import json
import os
import random
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.compare import install
from tests.support.processes import until

PREFIX = install.folder() / "gym"
PYTHON = PREFIX / "bin/python"
PACKAGES = PREFIX / "lib/python3.13/site-packages"
SERVERS = PACKAGES / "resources_servers"


def examples(server, name="example"):
    lines = (SERVERS / server / f"data/{name}.jsonl").read_text().split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def free_port():
    """Below the ports that the kernel hands out, so that a dead server's is not taken meanwhile."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(20000, 32000)))
            return port


def block(kind, implementation, **settings):
    address = {"entrypoint": "app.py", "host": "127.0.0.1", "port": free_port()}
    return {kind: {implementation: settings | address}}


class Gym:
    """Each server is a process group of its own."""

    def __init__(self, folder):
        assert PYTHON.exists(), "Gym is not installed: run `make test-interop`."
        self.folder = Path(folder)
        # Ray asks cloud metadata addresses when it starts. It cannot be imported, and the second
        # file would stop it if it could.
        (self.folder / "ray.py").write_text("raise ImportError('Ray is not allowed here')")
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {
            "PATH": f"{PYTHON.parent}:/usr/bin:/bin",
            "HOME": str(folder),
            "PYTHONPATH": str(folder),
            "HF_HUB_OFFLINE": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        command = [PYTHON, Path(__file__).with_name("zygote.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._zygote = subprocess.Popen(command, cwd=folder, env=self.env, **pipes)
        self._servers, self._lock = [], threading.Lock()

    def resources(self, implementation, **settings):
        config = block("resources_servers", implementation, **{"domain": "other"} | settings)
        return self.server("resources", {"resources": config}).start()

    def server(self, name, config):
        self._servers.append(Server(self, name, config))
        return self._servers[-1]

    def fork(self, order):
        with self._lock:
            print(json.dumps(order), file=self._zygote.stdin, flush=True)
            return int(self._zygote.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in self._servers:
            server.kill()
        self._zygote.kill()
        self._zygote.communicate()


class Server:
    def __init__(self, gym, name, config):
        [(kind, inner)] = config[name].items()
        [(implementation, settings)] = inner.items()
        self.port, self.url = settings["port"], f"http://127.0.0.1:{settings['port']}"
        self.log = gym.folder / f"{implementation}-{self.port}.log"
        config = {
            "dry_run": False,
            "head_server": {"host": "127.0.0.1", "port": free_port()},
        } | config
        self._gym, self._pid = gym, None
        self._order = {
            "script": str(PACKAGES / kind / implementation / "app.py"),
            "env": {"NEMO_GYM_CONFIG_PATH": name, "NEMO_GYM_CONFIG_DICT": json.dumps(config)},
            "log": str(self.log),
        }

    def start(self, seconds=120):
        self._pid = self._gym.fork(self._order)
        until(lambda: self._listening() or not psutil.pid_exists(self._pid), seconds)
        assert self._listening(), self.log.read_text()[-3000:]
        return self

    def kill(self):
        if pid := self._pid:
            self._pid = None
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            until(lambda: not psutil.pid_exists(pid))

    def _listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
