"""How each contender is started, and how its scores are read."""

import json
import platform
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from benchmarks.compare import install, isolation
from benchmarks.compare.family import Family
from benchmarks.compare.work import Work

Process = subprocess.Popen[bytes]
PERDURE = (sys.executable, "-m", "perdure")
_HERE = Path(__file__).parent


class Contender(Protocol):
    def start(self, family: Family, work: Work, url: str) -> Process:
        """Begin the work in tasks.jsonl, or resume it. The process exits when it is done."""

    def right(self, folder: Path) -> int:
        """How many episodes scored 1."""


class WritesRollouts:
    def rows(self, folder: Path) -> list[dict[str, Any]]:
        return list(map(json.loads, (folder / "out/rollouts.jsonl").read_text().splitlines()))

    def right(self, folder: Path) -> int:
        return len({row["_ng_task_index"] for row in self.rows(folder) if row["reward"] == 1})


class Perdure(WritesRollouts):
    def start(self, family: Family, work: Work, url: str | None, **env: str) -> Process:
        return family.start(
            "run",
            *(*PERDURE, "run", "counter", "--dataset", "tasks.jsonl", "--output", "out"),
            *("--set", f"agent.max_turns={work.calls + 1}"),
            *(("--model-url", url) if url else ()),
            *(("--concurrency", work.in_flight) if work.in_flight else ()),
            **env,
        )


class NoOp:
    def start(self, family: Family, work: Work, url: str) -> Process:
        sizes = work.episodes, work.in_flight
        return family.start("run", sys.executable, "-P", _HERE / "noop.py", *sizes)

    def right(self, folder: Path) -> int:
        return len(set(re.findall(r"finished (\d+)", (folder / "run.log").read_text())))


class Gym(WritesRollouts):
    """At its leanest: the head and four servers as plain processes, without Ray."""

    _HEAD_PORT = 18201
    _HEAD = (
        "from nemo_gym.server_utils import HeadServer;"
        "_, thread, head = HeadServer.run_webserver(); head.mark_ready(); thread.join()"
    )
    _SERVER = (
        "import runpy, nemo_gym.server_utils as utils; utils.SimpleServer.ray_enabled = False;"
        "runpy.run_module('{}.{}.app', run_name='__main__')"
    )
    _SERVERS = {
        "resources": ("resources_servers", "example_session_state_mgmt"),
        "policy_model": ("responses_api_models", "openai_model"),
        "agent": ("responses_api_agents", "simple_agent"),
        "environment": ("environment_servers", "legacy_agent"),
    }

    def start(self, family: Family, work: Work, url: str) -> Process:
        isolation.require()
        programs = install.folder() / "gym/bin"
        python, env = programs / "python", {"NEMO_GYM_CONFIG_DICT": json.dumps(self._config(url))}
        family.start("head", python, "-c", self._HEAD, **env)
        for name, module in self._SERVERS.items():
            code = self._SERVER.format(*module)
            family.start(name, python, "-c", code, NEMO_GYM_CONFIG_PATH=name, **env)
        ports = range(self._HEAD_PORT, self._HEAD_PORT + len(self._SERVERS) + 1)
        family.until(lambda: all(map(_listening, ports)))
        return family.start(
            "run",
            *(programs / "gym", "eval", "run", "--no-serve", "--agent", "agent"),
            *("--input", "tasks.jsonl", "--output", "out/rollouts.jsonl"),
            *("--concurrency", work.in_flight),
            *("++head_server.host=127.0.0.1", f"++head_server.port={self._HEAD_PORT}"),
            *(["--resume"] if (family.folder / "out").exists() else []),
        )

    def _config(self, url: str) -> dict[str, Any]:
        link = {name: {"type": kind, "name": name} for name, (kind, _) in self._SERVERS.items()}
        settings = {
            "resources": {"domain": "agent"},
            "policy_model": {"openai_base_url": url, "openai_api_key": "-", "openai_model": "stub"},
            "agent": {"resources_server": link["resources"], "model_server": link["policy_model"]},
            "environment": {"agent_server": link["agent"]},
        }
        config = {"dry_run": False, "head_server": {"host": "127.0.0.1", "port": self._HEAD_PORT}}
        for port, (name, (kind, server)) in enumerate(self._SERVERS.items(), self._HEAD_PORT + 1):
            address = {"entrypoint": "app.py", "host": "127.0.0.1", "port": port}
            config[name] = {kind: {server: address | settings[name]}}
        return config


@dataclass
class Inspect:
    command: str = "eval"
    """`eval-set` is the one that resumes when it is given again."""
    checkpoints: bool = False

    def start(self, family: Family, work: Work, url: str) -> Process:
        isolation.require()
        shutil.copy(_HERE / "inspect_task.py", family.folder)
        if self.checkpoints:
            self._provide_restic()
        return family.start(
            "run",
            *(self._program("inspect"), self.command, "inspect_task.py", "--log-dir", "logs"),
            *("--model", "openai-api/stub/stub", "--display", "none"),
            *("--max-connections", work.in_flight, "--max-samples", work.in_flight),
            *(("-T", "checkpoints=true", "--checkpoint=turn:1") if self.checkpoints else ()),
            STUB_BASE_URL=url,
            STUB_API_KEY="-",
        )

    def right(self, folder: Path) -> int:
        command = [self._program("python"), "inspect_task.py"]
        return len(set(subprocess.check_output(command, cwd=folder).split()))

    def _provide_restic(self) -> None:
        """Where Inspect would have downloaded it to."""
        cpu = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        path = Path.home() / f".cache/inspect_ai/bin/restic_{install.RESTIC}_linux_{cpu}"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._program("restic"), path)

    def _program(self, name: str) -> Path:
        return install.folder() / "inspect/bin" / name


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
