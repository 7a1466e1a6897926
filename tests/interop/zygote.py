"""Runs in Gym's own Python. It imports Gym once, which takes seconds, and forks each server."""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import nemo_gym.base_resources_server
import nemo_gym.base_responses_api_agent  # noqa: F401

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
while line := sys.stdin.readline():
    order = json.loads(line)
    if child := os.fork():
        print(child, flush=True)
        continue
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for stream in (1, 2):
        os.dup2(os.open(order["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    os.environ.update(order["env"])
    # Gym starts a server as a script, beside its own modules.
    os.chdir(folder := Path(order["script"]).parent)
    sys.argv, sys.path[0] = [order["script"]], str(folder)
    runpy.run_path(order["script"], run_name="__main__")
    break
