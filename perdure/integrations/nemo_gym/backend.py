"""A session on a resources server.

Its state is in the server's memory, and a server that has restarted accepts the old cookie with
none. So a session is trusted only by the process that seeded it, only while the watch on its
server lasts, and only if every request sent to it was answered. Where a proxy could hide a
restart from that watch, the session's score is confirmed by replay.
"""

import asyncio
import json
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from perdure.core.errors import (
    BadInput,
    Exhausted,
    Fault,
    FaultKind,
    NotSent,
    Permanent,
    Transient,
    Unavailable,
)
from perdure.core.log import log, said_lately
from perdure.core.text import shorten
from perdure.core.traits import EnvironmentTraits
from perdure.core.types import Json, Response, StepName, ToolCall, Value, Verdict
from perdure.environments.backend import (
    TOOL_ERROR,
    EnvironmentBackend,
    SeedResult,
    Session,
    ToolResult,
    mistake,
    unknown_tool,
)
from perdure.integrations.nemo_gym import wire
from perdure.integrations.nemo_gym.confirm import Replay, confirmed
from perdure.integrations.nemo_gym.line import Line
from perdure.integrations.nemo_gym.metrics import server_metrics
from perdure.integrations.nemo_gym.profile import Profile
from perdure.integrations.nemo_gym.routing import GymOptions, route, urls
from perdure.integrations.nemo_gym.server import PASSING, GymServer, GymServers, HttpReply
from perdure.integrations.nemo_gym.watch import Held, ServerInstance
from perdure.journal.files import digest_of
from perdure.journal.journal import Journal
from perdure.journal.run import RunState
from perdure.recipe.rows import PARAMS, params_of

_CONTROL = ("seed_session", "verify", "close_session", "aggregate_metrics", "reverify_mode", "mcp")
_ROUTE = re.compile(r"\w[\w.:-]*")
_UNCONFIRMED = (
    "scored unconfirmed: a restart of the server could go unseen, and this episode may not be "
    "replayed. Connect to the server directly"
)


class State(Value):
    name: str
    """The server knows the session by this id, if it takes one."""
    token: str
    """This is Perdure's id for the session. Two attempts at a seed may share only `name`."""
    profile: Profile
    cookies: dict[str, str]
    calls: int = 0
    proven: bool = True
    """This is true if every request is known to have reached the process that was seeded."""
    reward: float = 0
    last_step: Json = {}
    sandbox_access: Json | None = None
    """An agent server uses this to reach the sandbox that the resources server lends, if any."""

    @property
    def untouched(self) -> bool:
        """Say whether there is no state to lose. Some servers wrongly claim to keep none."""
        return self.profile.stateless and not (self.profile.own_seed or self.calls)

    def held_in(self, life: ServerInstance | None) -> Held | None:
        """Give the session if that server process has it with exactly the recorded calls."""
        held = life.sessions.get(self.token) if life else None
        return held if held and held.calls == self.calls else None


class GymBackend(EnvironmentBackend):
    Options = GymOptions
    options: GymOptions
    traits = EnvironmentTraits(state="worker", gives_prompt=True)

    @property
    def _servers(self) -> GymServers:
        return self.connections.get(GymServers)

    def check(self) -> None:
        if not urls(self.options):
            raise BadInput(
                "This recipe needs a NeMo Gym resources server. Give its URL with "
                "--environment-url, or as environment.url or environment.routes in the recipe."
            )

    async def reach(self) -> None:
        await asyncio.gather(*(self._servers[url].reach() for url in urls(self.options)))

    async def metrics(self, journal: Journal, state: RunState, rollouts: Path) -> dict[str, Json]:
        return await server_metrics(self._servers, journal, state, rollouts)

    def check_row(self, row: Json) -> None:
        route(self.options, row)
        if "input" not in params_of(row):
            raise ValueError(f'a Gym server needs "{PARAMS}": {{"input": ...}}, even if it is []')

    async def seed(self, session: Session) -> SeedResult:
        server = self._server(session)
        life, profile = await server.connect()
        # A first seed can be found again by its name. A later one must never meet a used session.
        token = secrets.token_hex(8)
        name = f"{session.episode}-{token}" if session.position else str(session.episode)
        line = server.lines.take()
        try:
            answer, profile = await _seed(server, line, session, profile, name)
            line.hold()
            if not await server.watch.lasted(life):
                raise _restarted(server)
            reply = answer.body(FaultKind.ENVIRONMENT_ERROR)
        except BaseException:
            server.lines.give_back(line)
            raise
        if profile.stepwise and (reply.get("info") or {}).get("supports_explicit_close") is True:
            profile = replace(profile, closers=("close",))
        observation = wire.first_observation(reply)
        life.sessions[token] = Held(line, _digest(observation))
        state = State(
            name=name,
            token=token,
            profile=profile,
            cookies=answer.cookies,
            proven=life.direct,
            sandbox_access=reply.get("sandbox_access") if profile.typed else None,
        )
        by_name = profile.typed and profile.own_seed and session.position > 0
        return SeedResult(
            observation,
            state.model_dump(mode="json"),
            unlabelled=by_name or bool({"close", "end_session"} & {*profile.closers}),
            stepwise=profile.stepwise,
        )

    async def call(self, session: Session, call: ToolCall) -> ToolResult:
        seen = await self._call(session, call)
        if seen.state != session.state and (held := self._held(session)):
            held.moves.append((call, _output(call, seen)))
        return seen

    async def verify(self, session: Session, response: Response) -> Verdict:
        state, server = State(**session.state), self._server(session)
        held = state.held_in(server.watch.life)
        verdict = await self._verdict(session, response)
        nothing_to_lose = not (state.profile.own_seed or state.calls)
        # A stepwise session has its score from its steps, and was sent nothing just now.
        same_line = state.profile.stepwise or bool(held and held.line and held.line.unbroken)
        if nothing_to_lose or (state.proven and same_line):
            return verdict
        if state.sandbox_access or (state.calls and self.recipe.environment.recovery != "replay"):
            if not said_lately("unconfirmed"):
                log.warning(_UNCONFIRMED, server=server.url)
            return replace(verdict, info=verdict.info | {"unconfirmed": True})
        if not held:
            raise _untrusted(server)
        # A server with few sandboxes to give could not begin the replay while this one is open.
        with suppress(Fault):
            await _close(server, session, held.line)
            server.release(held)
        held.calls = None
        replay = partial(self._replay, session, held, response)
        again = partial(self._verify_again, session, response)
        return await confirmed(server.url, verdict, replay, again)

    async def close(self, session: Session) -> None:
        server, held = self._server(session), self._held(session)
        try:
            if not held or held.line:
                # A request that was cut off may still be holding up the line.
                free = held.line if held and held.line and not held.line.busy else None
                await _close(server, session, free)
        except Unavailable as down:
            raise Transient(down.kind, str(down)) from None
        finally:
            self._forget(session)

    def state_lost(self, session: Session, step: StepName, fault: Fault) -> bool:
        state = State(**session.state)
        if state.held_in(self._server(session).watch.life):
            return False
        if step == "verify" and state.untouched:
            return False
        self._forget(session)
        return True

    async def _call(self, session: Session, call: ToolCall) -> ToolResult:
        state = State(**session.state)
        if state.profile.stepwise:
            return await self._step(session, state, json.loads(call.arguments))
        if refusal := unknown_tool(session, call, _is_a_tool_route):
            return refusal
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError) as error:
            return mistake(session, f"Invalid tool call arguments: {error!r}")
        answer, state = await self._send(session, state, call.name, arguments)
        # Whatever the handler said is the tool's result, even its 500.
        invalid = answer.status in (404, 422)
        kind = {404: "unknown_tool", 422: "bad_arguments"}.get(answer.status, TOOL_ERROR)
        return ToolResult(
            answer.text,
            state.model_dump(mode="json"),
            invalid=invalid,
            error=kind if answer.status >= 400 else None,
            cause=str(answer.fault(TOOL_ERROR)) if answer.status >= 500 else None,
        )

    async def _verdict(self, session: Session, response: Response) -> Verdict:
        state = State(**session.state)
        if state.profile.stepwise:
            cut_short = not (state.last_step.get("terminated") or state.last_step.get("truncated"))
            ended = {"terminated": False, "truncated": True} if cut_short else {}
            return Verdict(state.reward, info=state.last_step | ended)
        body = wire.verify_request(session, response)
        if not state.untouched:
            # Some verifiers clean up, so this is the session's last request, however it goes.
            answer, _ = await self._send(session, state, "verify", body)
        else:
            answer = await self._server(session).send("verify", body, state.cookies)
        return wire.verdict(session, answer.url, answer.body(FaultKind.VERIFIER_ERROR))

    async def _verify_again(self, session: Session, response: Response) -> Verdict | None:
        """Ask for the score again. Give None if the server refuses the closed session."""
        if not (state := State(**session.state)).profile.stepwise:
            with suppress(Fault):
                body = wire.verify_request(session, response)
                answer = await self._server(session).send("verify", body, state.cookies)
                return wire.verdict(session, answer.url, answer.body(FaultKind.VERIFIER_ERROR))
        return None

    async def _replay(self, session: Session, held: Held, response: Response) -> Replay:
        """Play the calls of `held` in a new session, and score that."""
        seeded = await self.seed(replace(session, state={}))
        session, difference = replace(session, state=seeded.state), None
        if (output := _digest(seeded.content)) != held.first_output:
            difference = "the seed", output
        try:
            for number, (call, was) in enumerate(held.moves, 1):
                seen = await self._call(session, call)
                session = replace(session, state=seen.state)
                if not difference and (output := _output(call, seen)) != was:
                    difference = f"call {number}, {shorten(call.name, 80)}", output
                if seen.ending:
                    break
            return Replay(difference, await self._verdict(session, response))
        except Fault as fault:
            # Calls that were chosen for other outputs may make no sense to this session.
            if (
                difference
                and fault.kind != FaultKind.SESSION_LOST
                and not isinstance(fault, Unavailable)
            ):
                return Replay(difference, None)
            raise
        finally:
            try:
                await self.close(session)
            except Fault as fault:
                log.error("may be left open", cause=f"the session of a replay: {fault}")

    def _held(self, session: Session) -> Held | None:
        life = self._server(session).watch.life
        return life.sessions.get(session.state["token"]) if life and session.state else None

    def _forget(self, session: Session) -> None:
        server = self._server(session)
        life = server.watch.life
        if life and session.state and (held := life.sessions.pop(session.state["token"], None)):
            server.release(held)

    async def _step(self, session: Session, state: State, reply: Json) -> ToolResult:
        answer, state = await self._send(session, state, "step", wire.step_request(session, reply))
        if answer.status == 500:
            # The action may be what broke it, so the episode is not sampled again unasked.
            raise Exhausted(
                FaultKind.ENVIRONMENT_ERROR, str(answer.fault(FaultKind.ENVIRONMENT_ERROR))
            )
        said = answer.body(FaultKind.ENVIRONMENT_ERROR)
        last = {key: said.get(key) for key in ("terminated", "truncated", "info")}
        total = state.reward + wire.reward(answer.url, said.get("reward", 0))
        state = state.model_copy(update={"reward": total, "last_step": last})
        ending = "completed" if last["terminated"] else "truncated" if last["truncated"] else None
        turn = () if ending else wire.step_items(said)
        return ToolResult(None, state.model_dump(mode="json"), turn=turn, ending=ending)

    async def _send(
        self, session: Session, state: State, route: str, body: Any
    ) -> tuple[HttpReply, State]:
        server = self._server(session)
        life = server.watch.life
        if not (life and (held := state.held_in(life)) and (line := held.line)):
            raise _untrusted(server)
        held.calls = None
        try:
            answer = await server.send(route, body, state.cookies, line=line)
            proven = state.proven and line.unbroken
        except Unavailable:
            held.calls = state.calls
            if await server.watch.lasted(life):
                raise
            raise NotSent(FaultKind.SESSION_LOST, str(_restarted(server))) from None
        except Transient as dropped:
            raise (dropped if await server.watch.lasted(life) else _restarted(server)) from None
        if not await server.watch.lasted(life):
            raise _restarted(server)
        if answer.status in PASSING:
            raise answer.fault(
                FaultKind.VERIFIER_ERROR if route == "verify" else FaultKind.ENVIRONMENT_ERROR
            )
        held.calls = state.calls + 1
        now = {"cookies": answer.cookies, "calls": held.calls, "proven": proven}
        return answer, state.model_copy(update=now)

    def _server(self, session: Session) -> GymServer:
        try:
            return self._servers[route(self.options, session.row)[1]]
        except ValueError as error:
            raise Permanent(
                FaultKind.ENVIRONMENT_ERROR, f"The row has no server: {error}."
            ) from None


async def _seed(
    server: GymServer, line: Line, session: Session, profile: Profile, name: str
) -> tuple[HttpReply, Profile]:
    if profile.typed:
        answer = await server.send("seed_session", wire.typed_seed(session, name), {}, line=line)
        if answer.body(FaultKind.ENVIRONMENT_ERROR).get("resources_session_id") == name:
            return answer, profile
    # A server that did not echo the id has ignored the task, so its cookie is left behind too.
    route = "reset" if profile.stepwise else "seed_session"
    return await server.send(route, session.row, {}, line=line), replace(profile, typed=False)


async def _close(server: GymServer, session: Session, line: Line | None) -> None:
    if session.state:
        state = State(**session.state)
        name, closers, cookies = state.name, state.profile.closers, state.cookies
    else:
        # The seed was never recorded, but it may have arrived.
        typed = (await server.connect())[1].typed
        name, closers, cookies = str(session.episode), ("close_session",) if typed else (), {}
    for closer in closers:
        body = wire.identity(session, name) if closer == "close_session" else {}
        answer = await server.send(closer, body, cookies, line=line)
        if answer.status >= 300:
            raise answer.fault(FaultKind.ENVIRONMENT_ERROR)


def _is_a_tool_route(name: str) -> bool:
    return name not in _CONTROL and ".." not in name and bool(_ROUTE.fullmatch(name))


def _digest(output: object) -> str:
    return digest_of(json.dumps(output).encode())


def _output(call: ToolCall, seen: ToolResult) -> str:
    return _digest([seen.items(call), seen.ending])


def _untrusted(server: GymServer) -> NotSent:
    return NotSent(
        FaultKind.SESSION_LOST,
        f"The session on {server.url} cannot be trusted: that server has restarted, "
        "the worker that watched it is gone, or a request to it was cut off.",
    )


def _restarted(server: GymServer) -> Transient:
    return Transient(
        FaultKind.SESSION_LOST, f"{server.url} has stopped or restarted, and its sessions with it."
    )
