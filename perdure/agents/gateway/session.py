"""Where one attempt of one agent is served.

A request is written down before anything is done about it. A model call is then made at once, and
a tool call waits for the episode's next step. That step also takes each reply that has reached the
agent into the episode's own records. So a desk can be made again from the journal at any moment.
"""

import asyncio
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from perdure.agents.external import Access, Exit
from perdure.agents.gateway import calls, transcript
from perdure.agents.gateway.calls import Route
from perdure.agents.gateway.recorded import Call, CatchUp
from perdure.core.errors import Exhausted, Fault, Permanent
from perdure.core.types import EpisodeId, Json
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal, retry_io
from perdure.journal.keyless import cut_and_logged
from perdure.journal.plan import Plan
from perdure.journal.record import OUT_OF_TIME, Record, RecordedRequest
from perdure.journal.run import REFUSED

_FATAL = (REFUSED, "episode_time_limit", "journal_damaged")
_HELD = 2
"""Seconds beyond the model's own that a call may take with nothing amiss."""


class Model(Protocol):
    async def answer(self, id: EpisodeId, number: int) -> Record:
        """Make the recorded call unless it has been made. Raises a fault once tries are spent."""

    async def abandon(self, id: EpisodeId, number: int) -> None: ...


class AgentFinished(Exception):
    """The agent may ask for nothing more."""


class GatewaySession:
    def __init__(
        self,
        journal: Journal,
        model: Model,
        plan: Plan,
        episode: Episode,
        attempt: int,
        recorded: list[Call],
    ) -> None:
        self.plan, self.id, self.attempt, self.tools = (
            plan,
            episode.id,
            attempt,
            episode.tools or (),
        )
        self.token = plan.token(episode.id, attempt)
        self.url, self.port = "", 0
        self.turn: asyncio.Task[Exit] | None = None
        self.interrupted = episode.position > attempt
        """Whether the gateway has been down since the agent last got an answer."""
        self.fault: Fault | None = None
        self.refusal: str | None = None
        self.reply_ending: str | None = None
        """Each is set if it is what the agent's last model call got."""
        self._journal, self._model = journal, model
        self._writer, self._catch_up = calls.Writer(), CatchUp(recorded, attempt)
        self._asking, self._stir = asyncio.Lock(), asyncio.Event()
        self._ending: str | None = None
        self._waiting, self._waited, self._billed = 0, 0.0, 0.0
        self._owed = 0.0
        """Seconds that the agent has spent on calls which brought it no reply."""
        self._earlier_bills: dict[int | None, float] | None = None
        # Written in the same breath as a reply, which a journal is too slow for.
        self._receipts = Path(tempfile.gettempdir(), f"perdure-{plan.secret(self.id, 'receipts')}")
        receipts = self._receipts.read_text().split() if self._receipts.exists() else []
        delivered = dict.fromkeys(map(int, receipts))
        mine = {call.number: call for call in recorded if call.attempt == attempt}
        told = {n for n in episode.relayed if n in mine and mine[n].api != "tool"}
        if not self._receipts.exists():
            told |= set(sorted(episode.relayed)[:-1])
        self._undelivered = {n: c for n, c in mine.items() if n not in delivered and n not in told}
        self._news = deque(mine[n] for n in delivered if n in mine)
        self._next, self._last_heard = len(recorded), max([-1, *delivered, *told])
        self._calls_made = sum(call.api != "tool" for call in mine.values())
        self._first = min(mine, default=self._next)
        self._take_results(episode)

    @property
    def access(self) -> Access:
        return Access(self.url, self.token)

    @property
    def recorded(self) -> int:
        return self._catch_up.recorded

    @property
    def heard(self) -> bool:
        """Whether the agent has asked for anything at all."""
        return self._next > self._first

    async def held_up(self) -> bool:
        """Whether a call that the agent gave up on last had met a queue, an outage or a fault."""
        for call in list(self._undelivered.values()):
            if call.number > self._last_heard and call.api != "tool" and call.answer:
                with self._clock(running=True):
                    await asyncio.wait([call.answer])
                if call.answer.cancelled() or call.answer.exception():
                    return True
                if call.answer.result().retries or call.took > call.answer.result().seconds + _HELD:
                    return True
        return False

    def waited(self) -> float:
        """Seconds for which the agent has waited for the model, queues and outages included."""
        return self._waited + time.monotonic() * bool(self._waiting)

    @asynccontextmanager
    async def answering(self, api: Route, request: Json) -> AsyncIterator[Record]:
        """The block delivers the answer. If it does not, an identical request may still get it."""
        taking = asyncio.create_task(self._take(api, request))
        try:
            with self._clock(running=api != "tool"):
                call = await asyncio.shield(taking)
                answer = await self._answer(call)
            yield answer
            self._delivered(call, answer)
        finally:
            taking.add_done_callback(_let_go)

    async def news(self, episode: Episode, seconds: float) -> Json | None:
        """The fields of the episode's next record. None once the agent has ended, or in time."""
        assert self.turn
        self.turn.add_done_callback(self._wake)
        self._take_results(episode)
        try:
            async with asyncio.timeout(seconds):
                while (
                    not (self._news or self._ending or self._doomed or self.turn.done())
                    and self._owed < 1
                ):
                    self._stir.clear()
                    await self._stir.wait()
        except TimeoutError:
            return None
        finally:
            self.turn.remove_done_callback(self._wake)
        if self._news:
            return await self._told(episode, self._news[0])
        if self._doomed and self.fault:
            raise self.fault
        if self._ending:
            return {"termination": self._ending}
        owed, self._owed = self._owed, 0
        return {"seconds": owed} if owed else None

    async def close(self, *, abandon_calls: bool = False, for_good: bool = True) -> None:
        self._ending = self._ending or "closed"
        if self.turn:
            self.turn.cancel()
        for call in list(self._undelivered.values()):
            if call.answer and call.answer.cancel() and abandon_calls and call.api != "tool":
                await self._model.abandon(self.id, call.source)
        if for_good:
            self._receipts.unlink(missing_ok=True)

    @property
    def _doomed(self) -> bool:
        return isinstance(self.fault, Permanent) and self.fault.kind in _FATAL

    async def _take(self, api: Route, request: Json) -> Call:
        request = cut_and_logged(request)
        digest = calls.identity(api, request)
        async with self._asking:
            if self._ending:
                raise AgentFinished(self._ending)
            left = (c for c in self._undelivered.values() if c.digest == digest and not c.awaited)
            call = next(left, None) or await self._write_down(api, request, digest)
            call.awaited = True
        if call.answer is None and api == "tool":
            call.answer = asyncio.get_running_loop().create_future()
            if call not in self._news:
                self._news.append(call)
            self._wake()
        elif call.answer is None:
            call.answer = asyncio.create_task(self._model.answer(self.id, call.source))
            call.answer.add_done_callback(partial(self._made, call, time.monotonic()))
        return call

    def _made(self, call: Call, began: float, answer: asyncio.Future[Record]) -> None:
        call.took = time.monotonic() - began
        if not answer.cancelled() and (answer.exception() or not call.awaited):
            worked = min(call.took, 1) if answer.exception() else answer.result().seconds
            self._owed += self._bill(worked)
            call.paid = True
            self._wake()

    def _bill(self, seconds: float) -> float:
        """No more than the agent has waited, so that calls which overlap are charged once."""
        seconds = min(seconds, max(self.waited() - self._billed, 0))
        self._billed += seconds
        return seconds

    async def _write_down(self, api: Route, request: Json, digest: str) -> Call:
        number, source = self._next, None
        if api != "tool":
            if self._calls_made == self.plan.recipe.agent.max_turns:
                self._end("max_turns")
            source = self._catch_up.source_for(digest)
        call = Call(number, self.attempt, api, digest, number if source is None else source)
        about = {"attempt": self.attempt, "digest": digest, "api": api, "source": call.source}
        about["earlier"] = self._calls_made
        record = Record(
            step="activate",
            asked=RecordedRequest(**about, **self._writer.delta(number, api, request)),
        )
        stored = await retry_io(lambda: self._journal.append(Episode(self.id, number), record))
        if stored.last != record:
            self.fault = Exhausted("gateway_moved", "Another worker has taken this episode over.")
            raise self.fault
        self._next, self._calls_made = number + 1, self._calls_made + (api != "tool")
        self._undelivered[number] = call
        return call

    async def _answer(self, call: Call) -> Record:
        assert call.answer
        # Not awaited itself, or a caller who leaves would cancel it.
        await asyncio.wait([call.answer])
        if call.answer.cancelled():
            raise AgentFinished(self._ending)
        try:
            answer = call.answer.result()
        except Fault as fault:
            del self._undelivered[call.number]
            self.fault = fault
            self._calls_made -= not isinstance(fault, Permanent)
            self._wake()
            raise
        if answer.termination == OUT_OF_TIME:
            self._end(OUT_OF_TIME)
        return answer

    def _delivered(self, call: Call, answer: Record) -> None:
        with suppress(OSError), self._receipts.open("a") as receipts:
            receipts.write(f"{call.number}\n")
        del self._undelivered[call.number]
        self._last_heard = max(self._last_heard, call.number)
        self.interrupted = False
        if call.api != "tool":
            self.fault, self.refusal = self.fault if self._doomed else None, answer.termination
            self.reply_ending = answer.reply.ending if answer.reply else None
            self._news.append(call)
            self._wake()

    def _take_results(self, episode: Episode) -> None:
        self._news = deque(call for call in self._news if call.number not in episode.relayed)
        for call in self._undelivered.values():
            if call.api == "tool" and (at := episode.relayed.get(call.number)) is not None:
                call.answer = call.answer or asyncio.get_running_loop().create_future()
                if not call.answer.done():
                    invalid = {"invalid": episode.agent.get("invalid") == at}
                    result = Record(step="tool", items=episode.items[at : at + 1], agent=invalid)
                    call.answer.set_result(result)

    async def _told(self, episode: Episode, call: Call) -> Json:
        asked, request = await calls.read(self._journal, self.id, call.number)
        if call.api == "tool":
            return {"call": call.number, **transcript.of_tool(episode, call.number, request)}
        answer = await self._model.answer(self.id, call.source)
        seconds = 0 if call.paid else self._bill(answer.seconds)
        if call.replayed:
            if self._earlier_bills is None:
                records = await self._journal.records(self.id)
                self._earlier_bills = {record.call: record.billed for record in records}
            seconds = self._earlier_bills.get(call.source, seconds)
        said = (
            {} if answer.termination else transcript.of_reply(episode, request, asked.kept, answer)
        )
        spent = {"seconds": seconds, "billed": seconds}
        return said | spent | {"call": call.number, "replayed": call.replayed}

    @contextmanager
    def _clock(self, *, running: bool) -> Iterator[None]:
        def add(callers: int) -> None:
            waited, self._waiting = self.waited(), self._waiting + callers
            self._waited = waited - time.monotonic() * bool(self._waiting)

        add(+running)
        try:
            yield
        finally:
            add(-running)

    def _end(self, ending: str) -> None:
        self._ending = ending
        self._wake()
        raise AgentFinished(ending)

    def _wake(self, _: object = None) -> None:
        self._stir.set()


def _let_go(taking: asyncio.Task[Call]) -> None:
    if not (taking.cancelled() or taking.exception()):
        taking.result().awaited = False
