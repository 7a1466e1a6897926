"""Real Perdure processes on a real Temporal server, and the faults that strike them."""

import random
import resource
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.crash.checker import check
from tests.crash.ledger import Ledger
from tests.support.model import ScriptedModel
from tests.support.processes import Shell, lines, spare_ports, until, write_rows
from tests.support.s3 import S3Server

HERE = Path(__file__).parent
RECIPE = f"environment: {HERE}/environment.py:Tally\ndataset: tasks.jsonl\nconcurrency: 16\n"


class World:
    """`shared` has `perdure up` and both workers as processes. Otherwise `run` does it all.

    With `carrying`, the model worker has the environment's code, and so runs its tools too.
    With `s3`, each of those processes has a folder of its own, and they meet only in the bucket.
    """

    def __init__(self, folder, *, shared, carrying=False, s3=False):
        self._stack = ExitStack()
        self.ledger = self._stack.enter_context(Ledger())
        self._stack.callback(self.ledger.shutdown)
        self.model = self._stack.enter_context(ScriptedModel(self.ledger.model))
        self.shell = self._stack.enter_context(
            Shell(folder, LEDGER_PORT=str(self.ledger.server_address[1]))
        )
        self.shell.program = [sys.executable, HERE / "victim.py"]
        self._recipe = RECIPE + ("heartbeat: 1.25s\n" if shared else "")
        self.s3 = s3 and self._stack.enter_context(S3Server(Path(folder) / "s3"))
        self.shell.env |= self.s3.env if s3 else {}
        self.commands = {"command": ("run", "recipe.yaml", "--output", "out")}
        if shared:
            self.commands = {
                "up": ("up", *spare_ports()),
                "episodes": ("worker", "episodes", "--import", HERE / "environment.py"),
                "model": ("worker", "model", "--model-url", self.model.url),
                **self.commands,
            }
            self.commands["model"] += self.commands["episodes"][2:] if carrying else ()
        else:
            self.commands["command"] += ("--model-url", self.model.url)
        self.processes, self.kills, self._starved = {}, 0, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, faults, *, spacing, seed):
        """Strike with each fault, `spacing` episodes apart, and return the checker's report."""
        self.write_tasks(spacing * (len(faults) + 1), seed)
        self.start_the_dead()
        for n, fault in enumerate(faults):
            task = {} if fault.kind == "log" else {"task": spacing * n + spacing // 2}
            self.ledger.arm(what=fault.moment, kind=fault.kind, **task)
            self.ledger.admit(spacing * (n + 1))
            trip = self.wait_for(self.ledger.tripped, fault)
            self.ledger.note({"what": "fault", "fault": fault})
            getattr(self, f"_{fault.action.replace(' ', '_')}")(trip)
            trip.release()
            self.start_the_dead()
            self.ledger.note({"what": "healed"})
        return self.finish()

    def kill_all_at(self, **event):
        self.ledger.admit(len(self._rewards))
        self.ledger.arm(**event)
        self.start_the_dead()
        trip = self.wait_for(self.ledger.tripped, event)
        self.ledger.note({"what": "fault"})
        self._kill_all(trip)
        trip.release()
        self.ledger.note({"what": "healed"})

    def write_tasks(self, number, seed, calls=(1, 2, 3)):
        draw = random.Random(seed)
        rows = [
            {"number": n, "calls": draw.choice(calls), "worth": draw.choice([0, 0.5, 1])}
            for n in range(number)
        ]
        for row in rows:
            row["responses_create_params"] = {"input": f"{row['number']} {row['calls']}"}
        write_rows(self.shell.folder / "tasks.jsonl", rows)
        (self.shell.folder / "recipe.yaml").write_text(self._recipe)
        self._rewards = {row["number"]: row["worth"] for row in rows}

    def finish(self):
        self.ledger.admit(len(self._rewards))
        until(
            lambda: self._retype_if_starved() or self.processes["command"].status is not None, 600
        )
        self.processes["command"].wait(0)
        out = self.shell.folder / "out"
        rows = lines(out / "rollouts.jsonl") + lines(out / "rollouts_failures.jsonl")
        return check(self.ledger.events, rows, self._rewards)

    def start_the_dead(self):
        for name, command in self.commands.items():
            if name not in self.processes:
                at = name if self.s3 and name != "command" else "."
                if name == "up":
                    self.processes[name], settings = self.shell.up(*command[1:], at=at)
                    self.shell.env |= settings
                else:
                    self.processes[name] = self.shell.start(*command, at=at)

    def wait_for(self, condition, what):
        def or_a_death():
            self._retype_if_starved()
            for name, process in self.processes.items():
                alive = process.status is None or process is self._starved
                assert alive, f"{name} ended before {what}:\n{process.output}"
            return condition()

        try:
            return until(or_a_death, 120)
        except AssertionError as error:
            logs = (
                f"--- {name}\n{process.output[-1000:]}" for name, process in self.processes.items()
            )
            raise AssertionError("\n".join([f"{what}: {error}", *logs])) from None

    def kill(self, *names, family=False):
        self.kills += 1
        for name in names:
            self.processes.pop(name).kill(family)

    def _owner(self, trip):
        return next(
            name
            for name, process in self.processes.items()
            if process.popen.pid == trip.event["pid"]
        )

    def _everything(self):
        return [member for process in self.processes.values() for member in process.family()]

    def _kill_worker(self, trip):
        self.kill(self._owner(trip))

    def _kill_command(self, trip):
        self.kill("command")

    def _kill_server(self, trip):
        self.kills += 1
        server = self.wait_for(self._server, "Temporal's start")
        server.kill()
        trip.release()
        self.wait_for(lambda: self._server() not in (None, server), "Temporal's restart")

    def _kill_store(self, trip):
        self.kills += 1
        self.s3.stop()
        trip.release()
        self.s3.start()

    def _server(self):
        for process in self._everything():
            with suppress(psutil.NoSuchProcess):
                if process.name() == "temporal":
                    return process
        return None

    def _kill_all(self, trip):
        self.kill(*self.processes, family=True)

    def _kill_resume(self, trip):
        """Everything dies, and dies again while the command is putting its files in order."""
        self._kill_all(trip)
        self.ledger.arm(what="writing", kind="rollouts.jsonl")
        self.start_the_dead()
        again = self.wait_for(self.ledger.tripped, "the resume")
        self.ledger.note({"what": "fault", "fault": "the resume is killed"})
        self._kill_all(again)
        again.release()

    def _lose_reply(self, trip):
        trip.release("lose")

    def _fill_disk(self, trip):
        """No process may make a file grow, Temporal included, until the worker has tried twice."""
        limited = self._everything()
        was = resource.getrlimit(resource.RLIMIT_FSIZE)
        for process in limited:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (0, was[1]))
        seen = len(self.ledger.events)
        trip.release()
        until(
            lambda: (
                self.ledger.events[seen:].count(trip.event) >= 2 or self.processes["command"].status
            )
        )
        for process in limited + self._everything():
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, was)
        self._starved = self.processes["command"]

    def _retype_if_starved(self):
        """A command that could not write its files stops, perhaps a moment after there is room."""
        if (
            self._starved
            and self._starved is self.processes.get("command")
            and self._starved.status
        ):
            self.processes.pop("command").wait(1)
            self.ledger.note({"what": "fault", "fault": "the command stopped for want of room"})
            self.start_the_dead()
            self.ledger.note({"what": "healed"})

    def _freeze(self, trip):
        """A second worker takes the step over and goes on. Then the first finishes it too."""
        name, event = self._owner(trip), trip.event
        frozen, seen = self.processes.pop(name), len(self.ledger.events)
        frozen.signal(signal.SIGSTOP)
        self.start_the_dead()
        task = {"task": event["task"], "kind": "outcome"} if "task" in event else {"kind": "log"}
        self._until_seen(seen, what="recorded", **task)
        self.ledger.note({"what": "thawed", "pid": event["pid"]})
        seen = len(self.ledger.events)
        trip.release()
        frozen.signal(signal.SIGCONT)
        # A late seed may be told to stop before it writes, but never before it has closed.
        late = {"what": "recorded"} if event["what"] == "writing" else {"what": "closed"}
        self._until_seen(seen, **{k: event[k] for k in ("pid", "task") if k in event}, **late)
        assert frozen.status is None, frozen.output
        # Both now serve the queue, so keep the one that woke, and let it prove itself.
        self.ledger.note({"what": "fault", "fault": "the second worker is killed"})
        self.kill(name)
        self.processes[name] = frozen

    def _thaw_in_call(self, trip):
        """The frozen worker wakes with an answer, while its successor is inside the same call."""
        name, event = self._owner(trip), trip.event
        frozen, task = self.processes.pop(name), event["task"]
        frozen.signal(signal.SIGSTOP)
        self.ledger.arm(what="began", task=task, step=event["step"])
        self.start_the_dead()
        successor = self.wait_for(self.ledger.tripped, "the successor's call")
        self.ledger.note({"what": "thawed", "pid": event["pid"]})
        self.ledger.note({"what": "held", "task": task})
        seen = len(self.ledger.events)
        trip.release()
        frozen.signal(signal.SIGCONT)
        self._until_seen(seen, what="recorded", pid=event["pid"], task=task)
        time.sleep(1)
        self.ledger.note({"what": "released", "task": task})
        successor.release()
        self.ledger.note({"what": "fault", "fault": "the second worker is killed"})
        self.kill(name)
        self.processes[name] = frozen

    def _until_seen(self, since, **fields):
        def seen():
            return any(fields.items() <= event.items() for event in self.ledger.events[since:])

        self.wait_for(seen, fields)
