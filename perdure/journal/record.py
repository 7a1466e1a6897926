"""What one step adds to an episode. Its defaults are not stored, and so are part of the format."""

from typing import Literal

from perdure.core.reply import Reply
from perdure.core.types import Failure, Json, StepName, ToolCall, Value, Verdict


class Loss(Value):
    """Why the environment's state can no longer be vouched for, and what is to be done."""

    step: StepName
    kind: str
    cause: str
    remedy: Literal["replay", "restart"]


class Trouble(Value):
    """A tool raised or ran out of time. That is the agent's doing, if the tool ever works."""

    cause: str
    episodes: int
    """How many the run had then. It may grow, and its log must still be read the same way."""


class RecordedRequest(Value):
    """A request to the gateway, as what is new since the call `base`."""

    attempt: int
    digest: str
    api: Literal["chat", "responses", "tool"]
    source: int
    """The call whose reply answers it: itself, or one of an earlier attempt."""
    earlier: int = 0
    """How many model calls this attempt had made."""
    base: int | None = None
    fields: Json | None = None
    """A delta on all but the history."""
    kept: int = 0
    more: tuple[Json, ...] | None = None
    """The history is the first `kept` messages of the base's, and then these."""


class Branch(Value):
    """Ends the records that an episode took over from its parent."""

    parent: str
    turn: int | None = None
    """For a fork: how many turns were kept. None if the whole is only to be graded again."""
    reward: float | None = None
    """The parent's."""
    replay: bool = True
    """False if the environment's state came along with the records."""


class Difference(Value):
    """The first thing that a replay gave which is not on record."""

    turn: int
    step: str
    was: str
    now: str


class Record(Value):
    """What one step added."""

    step: StepName
    parent: str = ""
    """The digest of the record before, so that a chain can never be spliced."""
    round: int = 0
    """On the outcome: which round it ends."""
    seconds: float = 0
    retries: int = 0
    crashes: int = 0
    """How many of those followed the loss of a worker."""
    observation: tuple[Json, ...] = ()
    """Items that the seed adds to the prompt."""
    prompt: tuple[Json, ...] = ()
    """From an agent that has its own: all that comes before the model's first reply."""
    tools: tuple[Json, ...] | None = None
    items: tuple[Json, ...] = ()
    result: str | None = None
    """If the agent reworded a tool's result: a digest of the result itself, to check a replay."""
    tool_error: str | None = None
    """The kind of mistake that the agent made in this tool call, if it made one."""
    trouble: Trouble | None = None
    cut_off: bool = False
    """The call never came back, so a replay does not make it."""
    environment: Json | None = None
    """A delta on the environment's state."""
    agent: Json | None = None
    reply: Reply | None = None
    calls: tuple[ToolCall, ...] = ()
    """The tool calls to run next."""
    drop_calls: bool = False
    """The rest of the turn's calls are not to run."""
    termination: str | None = None
    unverified: bool = False
    """On closing the agent: no verify step is to follow."""
    verdict: Verdict | None = None
    logs: str | None = None
    """The digest of the verifier's logs, in the run's files."""
    failure: Failure | None = None
    left_open: str | None = None
    lost: Loss | None = None
    """The step was not done. A seed is to follow, which rebuilds the environment or restarts."""
    rebuilt: bool = False
    restarted: bool = False
    stepwise: bool = False
    host: str | None = None
    """On a seed: the queue of the workers that can go on with this session."""
    agent_limit: float | None = None
    """On a seed: the seconds that the task itself gives its agent."""
    amended: tuple[str, ...] = ()
    asked: RecordedRequest | None = None
    call: int | None = None
    """The number of the gateway's call that this tells of."""
    billed: float = 0
    """The part of `seconds` that is that call's. A replay of it is charged the same."""
    replayed: bool = False
    """That call was answered with a reply from an earlier attempt."""
    agent_hosts: tuple[str, ...] = ()
    """The queues from which an agent that owns its loop can be reached, the best first."""
    agent_logs: str | None = None

    branch: Branch | None = None
    difference: Difference | None = None


OUT_OF_TIME = "agent_time_limit"
AGENT_STEPS = ("activate", "model", "tool")
"""The steps that count against the agent's own time."""
