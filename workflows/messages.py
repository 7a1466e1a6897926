"""All that passes through Temporal: positions, counts and names, and no text of a task or model."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator, model_validator

from perdure.core.types import Failure, StepName, Value
from perdure.journal.envelope import FORMAT, NewerFormat
from perdure.journal.plan import Queues
from perdure.recipe.schema import Limits

EPISODE_WORKFLOW = "Episode"
RUN_WORKFLOW = "Run"
CALL_WORKFLOW = "Call"
DISPATCH = "dispatch"
MACHINE_QUEUE = "perdure-machine-"
"""Begins the name of the queue that all workers on one machine serve."""


class Input(Value):
    """A worker that meets a newer format fails the task, and Temporal keeps it for one that can."""

    format: int = FORMAT

    @model_validator(mode="before")
    @classmethod
    def _not_newer(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and fields.get("format", FORMAT) > FORMAT:
            raise NewerFormat("This task from Temporal", fields["format"])
        return fields


class Progress(Value):
    """Where an episode stands. Every step returns one."""

    preview: str = ""
    """What the last step added, in numbers."""
    due: StepName | None = "seed"
    next_tool: str | None = None
    position: int = 0
    digest: str = ""
    round: int = 0
    turns: int = 0
    seconds: float = 0
    agent_seconds: float = 0
    termination: str | None = None
    reward: float | None = None
    masked: bool = False
    failure: Failure | None = None
    lost: StepName | None = None
    """The step that found the environment's state gone, until a seed has dealt with that."""
    host: str | None = None
    """The queue of the workers that can go on with the environment."""
    agent_limit: float | None = None
    agent_hosts: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        if self.failure:
            return "failed"
        return "unverified" if self.reward is None else "masked" if self.masked else "scored"

    @property
    def ending(self) -> str:
        return self.failure.kind if self.failure else self.termination or ""


class Budget(Value):
    """How long a step may take, and whose limit that is."""

    seconds: float
    limit: Literal["episode", "agent", "seed", "model", "tool", "verify", "cleanup"]


class RetryCounts(Value):
    """Why earlier attempts at a step ended. Any others were lost with their worker."""

    faults: int = 0
    waits: int = 0
    unheard: bool = False
    """An attempt that Temporal does not count may have died with its worker."""


class Step(Input):
    """The input of every episode activity."""

    episode: str
    name: StepName
    position: int
    digest: str
    round: int
    revision: int
    budget: Budget
    tries: int
    failure: Failure | None = None
    """For a closing step: why the episode is being closed early."""
    call: int | None = None
    """For a model step: the gateway's call that it answers."""
    host: str | None = None
    taken_over: bool = False
    """For a local step: another worker had the workflow, and may have died of this very step."""
    setbacks: RetryCounts = RetryCounts()
    """For a queued step: how its local attempt ended, if it had one."""


class Start(Input):
    """The input of an episode workflow. It goes on from `progress`, wherever that is."""

    episode: str
    revision: int
    queues: Queues
    limits: Annotated[Limits, PlainValidator(Limits.restore)]
    heartbeat: float
    progress: Progress
    local: bool = False
    paused: bool = False
    taken_over: bool = False
    """An earlier workflow may have been in the middle of the first step."""
    agent_beside: bool = False
    """Whether the agent is to be opened where the environment is."""


class Call(Input):
    """The input of the workflow that makes one model call for the gateway."""

    start: Start
    number: int
    digest: str


class Job(Input):
    """The input of a run workflow and of its dispatcher."""

    run: str
    queue: str
    heartbeat: float
    cancel: bool = False
