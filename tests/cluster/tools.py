"""The outside programs that this suite needs. One that cannot be had fails the test."""

import asyncio
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from perdure.workers.programs import find_program

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def from_conda(name, package=None):
    return asyncio.run(find_program(name, package or name))


def from_debian(*names):
    """Each package has a program of its own name."""
    if missing := [name for name in names if not shutil.which(name)]:
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            pytest.fail(f"Install these Debian packages, or run as root: {' '.join(missing)}")
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        run("apt-get", "update", env=env)
        run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=env)


def spare_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"
