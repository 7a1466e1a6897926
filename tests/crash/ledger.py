"""The ledger, and the model that writes to it. Both live outside every process that is killed."""

import asyncio
import itertools
import json
import queue
import random
import socketserver
import threading

import psutil
from aiohttp import web

from tests.support.model import calls, says


class Tripped:
    """An event whose process is held until the test lets it go."""

    def __init__(self, event):
        self.event, self._word = event, queue.Queue()

    def release(self, word="go"):
        self._word.put(word)

    def wait(self):
        return self._word.get()


class Ledger(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Line)
        self.events = []
        self._changed = threading.Condition()
        self._wire, self._open_below = None, 0
        self._trips = queue.Queue()
        self._samples = itertools.count()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def arm(self, **wire):
        """Hold the next event that has these fields."""
        with self._changed:
            self._wire = wire

    def tripped(self):
        try:
            return self._trips.get_nowait()
        except queue.Empty:
            return None

    def admit(self, tasks):
        """Seeds of later tasks wait, so that none can pass its fault before that is armed."""
        with self._changed:
            self._open_below = tasks
            self._changed.notify_all()

    def note(self, event):
        held = event["what"] == "began" and event["kind"] == "seed"
        with self._changed:
            self.events.append(event)
            self._changed.wait_for(lambda: not held or event["task"] < self._open_below)
        return self._trip(event)

    def _trip(self, event):
        with self._changed:
            if not (self._wire and self._wire.items() <= event.items()):
                return None
            # A held seed, or a call to the model, may outlast the process that it came from.
            if not psutil.pid_exists(event["pid"]):
                return None
            self._wire = None
        self._trips.put(trip := Tripped(event))
        return trip

    async def model(self, request):
        """Calls `apply` as often as the prompt says. Every reply is a sample never sent before."""
        task, wanted = map(int, request.prompt.split())
        pid = int(request.headers["Authorization"].rpartition("-")[2])
        about = {
            "task": task,
            "kind": "model",
            "step": f"model {len(request.results) + 1}",
            "pid": pid,
        }
        await self._note({"what": "began", **about})
        await asyncio.sleep(random.Random(str(request.key)).uniform(0, 0.3))
        sample = f"s{next(self._samples)}"
        if (
            await self._note(
                {"what": "sampled", "sample": sample, "history": request.results, **about}
            )
            == "lose"
        ):
            request.http.transport.abort()
            return web.Response()
        if len(request.results) == wanted:
            return says(sample)
        reply = calls(("apply", {"sample": sample}))
        reply["choices"][0]["message"]["tool_calls"][0]["id"] = sample
        return reply

    async def _note(self, event):
        trip = self.note(event)
        return trip and await asyncio.to_thread(trip.wait)

    def handle_error(self, request, address):
        """A process that was killed in mid-sentence is no error."""


class _Line(socketserver.StreamRequestHandler):
    def handle(self):
        trip = self.server.note(json.loads(self.rfile.readline()))
        self.wfile.write(f"{trip.wait() if trip else 'go'}\n".encode())
