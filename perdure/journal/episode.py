"""An episode is a chain of records, one a step. All that is known of it is their sum."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from perdure.core.items import ECHO, by_model
from perdure.core.reply import Reply
from perdure.core.tokens import Tokens, with_tokens
from perdure.core.types import EpisodeId, Failure, Json, StepName, ToolCall, Verdict, Version
from perdure.journal.delta import patched
from perdure.journal.record import (
    AGENT_STEPS,
    OUT_OF_TIME,
    Branch,
    Difference,
    Loss,
    Record,
    Trouble,
)


@dataclass(frozen=True)
class Episode:
    id: EpisodeId
    call: int | None = None
    """Set for the short chain of one call to the gateway, beside the episode's own."""
    position: int = 0
    """How many records there are, and so where the next one goes."""
    digest: str = ""
    size: int = 0
    last: Record | None = None
    due: StepName | None = "seed"
    """After a failure's outcome this is the seed again, which is where a retry begins.

    So it is after a score with `troubles`, which the run may yet turn down.
    """
    round: int = 0
    """The first round that has no outcome. Each `perdure retry` plays a new one."""

    observation: tuple[Json, ...] = ()
    prompt: tuple[Json, ...] = ()
    tools: tuple[Json, ...] | None = None
    """The tools on offer. None until the episode has been seeded."""
    items: tuple[Json, ...] = ()
    environment: Json = field(default_factory=dict)
    agent: Json = field(default_factory=dict)
    calls: tuple[ToolCall, ...] = ()
    """The tool calls of the last turn, and those of them that have yet to run."""
    pending: tuple[ToolCall, ...] = ()
    details: Json = field(default_factory=dict)
    usage: Json | None = None
    reasoning_field: str | None = None
    echoes: tuple[tuple[int, Json], ...] = ()
    """What else each reply has to go back to its server with, by the index of its last item."""
    tokens: tuple[tuple[int, Tokens], ...] = ()
    """Each call's token ids, with the index of its last item."""
    token_sequence: tuple[int, ...] = ()
    token_breaks: tuple[int, ...] = ()
    """The turns whose prompt did not extend the prompt and output of the turn before."""

    policy_versions: tuple[Version | None, ...] = ()
    branch: Branch | None = None
    difference: Difference | None = None
    restored: bool = True
    """False from a branch until a seed has given the episode an environment of its own."""
    stepwise: bool = False
    host: str | None = None
    agent_limit: float | None = None
    agent_hosts: tuple[str, ...] = ()
    agent_logs: str | None = None
    attempt: int | None = None
    """For an agent that owns its loop: the position at which it was last opened."""
    relayed: dict[int, int] = field(default_factory=dict)
    """Each of its calls that is on record here, with the number of items once it was."""
    replayed: int = 0
    touched: bool = False
    """Whether any tool call may have reached the environment."""
    lost: Loss | None = None
    losses: tuple[str, ...] = ()
    """The kind of each loss since a tool call last succeeded."""

    termination: str | None = None
    verdict: Verdict | None = None
    logs: str | None = None
    failure: Failure | None = None
    earlier_failures: tuple[Failure, ...] = ()
    left_open: tuple[str, ...] = ()
    tool_errors: tuple[str, ...] = ()
    tools_worked: tuple[str, ...] = ()
    troubles: dict[str, Trouble] = field(default_factory=dict)
    """The first of each tool that has not worked in this episode."""
    turns: int = 0
    retries: int = 0
    rebuilds: int = 0
    restarts: int = 0
    seconds: float = 0
    agent_seconds: float = 0

    @classmethod
    def unreadable(cls, id: EpisodeId, failure: Failure) -> Self:
        """Stands in for an episode whose records are damaged."""
        return cls(id, failure=failure, left_open=("all of it, as its records cannot be read",))

    def over(self, round: int) -> bool:
        return self.round > round or self.due is None

    @property
    def ended(self) -> bool:
        return self.last is not None and self.last.step == "outcome"

    @property
    def begun(self) -> bool:
        """Whether the agent has made a move, or has been set loose to."""
        return bool(self.turns or self.calls or self.detached or self.branch)

    @property
    def detached(self) -> bool:
        """Whether an agent that owns its loop has been opened, and no restart has followed."""
        return bool(self.agent.get("detached"))

    @property
    def regraded(self) -> bool:
        return self.branch is not None and self.branch.turn is None

    def history(self) -> list[Json]:
        """The items, as the next request sends them back."""
        items = with_tokens(self.items, self.tokens, sending=True)
        for index, echo in self.echoes:
            items[index] = items[index] | {ECHO: echo}
        return items

    def after(self, record: Record, digest: str, size: int) -> Self:
        was = self._reopened() if self.ended else self
        was = was._begun_again() if record.restarted else was
        verdict = record.verdict or was.verdict
        # A score is final: a cancellation that arrives after it changes nothing.
        failure = None if verdict else was.failure or record.failure
        in_vain = failure.retries if failure and not was.failure else 0
        closing = record.step in ("close_agent", "close_resources", "outcome")
        seconds = 0 if closing or record.lost else record.seconds
        now = replace(
            was._with_reply(record.reply, record.items) if record.reply else was._held(record),
            position=was.position + 1,
            digest=digest,
            size=was.size + size,
            last=record,
            round=record.round + 1 if record.step == "outcome" else was.round,
            observation=was.observation + record.observation,
            prompt=record.prompt or was.prompt,
            agent_limit=record.agent_limit or was.agent_limit,
            tools=was.tools if record.tools is None else record.tools,
            items=was.items + record.items,
            environment=patched(was.environment, record.environment),
            agent=was.agent if record.agent is None else record.agent,
            calls=record.calls or was.calls,
            pending=was._pending_after(record),
            termination=record.termination or was.termination,
            verdict=verdict,
            logs=record.logs or was.logs,
            failure=failure,
            left_open=was.left_open + ((record.left_open,) if record.left_open else ()),
            tool_errors=was.tool_errors + ((record.tool_error,) if record.tool_error else ()),
            retries=was.retries + record.retries + in_vain,
            rebuilds=was.rebuilds + record.rebuilt,
            seconds=was.seconds + seconds,
            agent_seconds=was.agent_seconds + seconds * (record.step in AGENT_STEPS),
        )
        if record.step == "tool" and was.pending and not record.lost:
            now = now._with_result(was.pending[0].name, record)
        now = now._with_gateway(record) if now.detached else now
        resumed = was.lost.step if was.lost and record.rebuilt else None
        return replace(now, due=resumed or now._due_after(record))

    def _reopened(self) -> Self:
        if not self.failure:
            return self._begun_again()
        earlier = (*self.earlier_failures, self.failure)
        return replace(self, failure=None, earlier_failures=earlier, losses=(), host=None)

    def _begun_again(self) -> Self:
        """Nothing is kept but the place in the journal, and the tally of what went wrong."""
        return type(self)(
            self.id,
            position=self.position,
            digest=self.digest,
            size=self.size,
            round=self.round,
            attempt=self.attempt,
            agent_hosts=self.agent_hosts,
            earlier_failures=self.earlier_failures,
            left_open=self.left_open,
            retries=self.retries,
            rebuilds=self.rebuilds,
            restarts=self.restarts + self.begun,
        )

    def _held(self, record: Record) -> Self:
        """Who holds the environment, and whether it can be vouched for."""
        if record.lost:
            return replace(
                self, lost=record.lost, losses=(*self.losses, record.lost.kind), host=None
            )
        if record.branch:
            return replace(self, branch=record.branch, restored=False)
        if record.step == "seed":
            held: Json = {"host": record.host, "restored": True}
            held["difference"] = record.difference or self.difference
            return replace(self, lost=None, stepwise=self.stepwise or record.stepwise, **held)
        if record.step == "tool" and (self.losses or not self.touched):
            return replace(self, touched=True, losses=())
        return replace(self, lost=None) if self.lost else self

    def _with_result(self, tool: str, record: Record) -> Self:
        if tool in self.tools_worked:
            return self
        if record.trouble:
            return replace(self, troubles={tool: record.trouble} | self.troubles)
        if record.tool_error or not record.items:
            return self
        troubles = {name: trouble for name, trouble in self.troubles.items() if name != tool}
        return replace(self, tools_worked=(*self.tools_worked, tool), troubles=troubles)

    def _with_gateway(self, record: Record) -> Self:
        told = {} if record.call is None else {record.call: len(self.items)}
        opened = record.step == "open_agent" and record.agent is not None
        return replace(
            self,
            attempt=self.position - 1 if opened else self.attempt,
            relayed=self.relayed | told if told else self.relayed,
            replayed=self.replayed + record.replayed,
            agent_hosts=record.agent_hosts or self.agent_hosts,
            agent_logs=record.agent_logs or self.agent_logs,
        )

    def _with_reply(self, reply: Reply, added: tuple[Json, ...]) -> Self:
        items = max((n for n, item in enumerate(added, 1) if by_model(item)), default=0)
        echoes = ((len(self.items) + items - 1, reply.echo),) if reply.echo and items else ()
        return replace(
            self._with_tokens(reply.tokens, items) if reply.tokens and items else self,
            echoes=self.echoes + echoes,
            turns=self.turns + 1,
            policy_versions=(*self.policy_versions, reply.policy_version),
            details=reply.details,
            usage=_total(self.usage, reply.details.get("usage")),
            reasoning_field=reply.reasoning_field or self.reasoning_field,
        )

    def _with_tokens(self, tokens: Tokens, items: int) -> Self:
        broke = tokens.shared < len(self.token_sequence)
        return replace(
            self,
            tokens=(*self.tokens, (len(self.items) + items - 1, tokens)),
            token_sequence=tokens.sequence(self.token_sequence),
            token_breaks=self.token_breaks + (self.turns + 1,) * broke,
        )

    def _pending_after(self, record: Record) -> tuple[ToolCall, ...]:
        if record.termination == OUT_OF_TIME or record.drop_calls:
            return ()
        return self.pending[record.step == "tool" and not record.lost :] + record.calls

    def _due_after(self, record: Record) -> StepName | None:
        match record.step:
            case _ if record.lost or record.branch:
                return "seed"
            case "seed":
                return "verify" if self.regraded else "open_agent"
            case "open_agent" | "activate" | "model" | "tool":
                going_on: StepName = "activate" if self.detached else "model"
                return "tool" if self.pending else "close_agent" if self.termination else going_on
            case "close_agent":
                return "close_resources" if self.failure or record.unverified else "verify"
            case "verify":
                return "close_resources"
            case "close_resources":
                return "outcome"
            case "outcome":
                return "seed" if self.failure or self.troubles else None


def _total(usage: Json | None, more: Json | None) -> Json | None:
    """As Gym sums usage: a call without any is skipped, and an unknown detail stays unknown."""
    if usage is None or more is None:
        return usage or more

    def add(a: Any, b: Any) -> Any:
        return _total(a, b) if isinstance(a, dict) else None if None in (a, b) else a + b

    return {key: add(value, more[key]) for key, value in usage.items()}
