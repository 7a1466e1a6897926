"""What a result was measured on, and with which versions."""

import asyncio
import os
import platform
import re
import subprocess
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare import install
from perdure.workers.programs import find_program

_PEER_PACKAGES = {"gym": "nemo-gym", "inspect": "inspect-ai"}


def describe() -> dict[str, Any]:
    temporal = asyncio.run(find_program("temporal", "temporalio-cli"))
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {
        "python": platform.python_version(),
        "perdure": metadata.version("perdure"),
        "commit": _says("git", "describe", "--always", "--dirty"),
        "temporalio": metadata.version("temporalio"),
        "temporal": _says(temporal, "--version"),
    }
    for peer, package in _PEER_PACKAGES.items():
        for found in install.folder().glob(f"{peer}/lib/python3.13/site-packages"):
            for installed in metadata.distributions(name=package, path=[str(found)]):
                versions[package] = installed.version
                versions[f"{package} python"] = _says(found.parents[2] / "bin/python", "-V")
    return {
        "date": date.today().isoformat(),
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "load_before": round(os.getloadavg()[0], 2),
        "versions": versions,
    }


def _says(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    return done.stdout.strip()
