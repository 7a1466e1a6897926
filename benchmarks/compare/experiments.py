"""The experiments: who takes part, on how much work, and the bars that Perdure is held to."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.compare import measure, schedule
from benchmarks.compare.contenders import Gym, Inspect, NoOp, Perdure
from benchmarks.compare.measure import Row
from benchmarks.compare.work import Work

Rows = dict[str, Row]
Part = tuple[Callable[[Work, Path], Row], Work]
_RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


@dataclass(frozen=True)
class Bar:
    claim: str
    relation: str
    limit: float
    figure: Callable[[Rows], float]

    def judge(self, rows: Rows) -> dict[str, Any]:
        """A bar whose contenders did not all run has no value, and is neither met nor missed."""
        try:
            value = self.figure(rows)
        except KeyError:
            value = None
        met = None if value is None else _RELATIONS[self.relation](value, self.limit)
        bar = f"{self.relation} {self.limit:g}"
        return {"claim": self.claim, "value": value, "bar": bar, "met": met}


@dataclass(frozen=True)
class Experiment:
    title: str
    method: str
    parts: dict[str, Part]
    bars: list[Bar]


def ratio(figure: str, ours: str, theirs: str, scale: float = 1) -> Callable[[Rows], float]:
    return lambda rows: scale * rows[ours][figure] / rows[theirs][figure]


def value(figure: str, ours: str) -> Callable[[Rows], float]:
    return lambda rows: rows[ours][figure]


_RUNNERS = {"perdure": Perdure(), "gym": Gym(), "inspect": Inspect()}
_CPU = partial(ratio, "cpu_ms_per_episode", "perdure")
_COST_METHOD = (
    "CPU and rate are all-in: the whole run less a run of one episode, over every process but the "
    "model. The window rate runs from the first call to the last answer. Memory is the largest "
    "sum of samples taken each second."
)


def cost(quick: bool) -> Experiment:
    work = Work(16, 5, 0, in_flight=8) if quick else Work(512, 5, 0, in_flight=256)
    contenders = _RUNNERS | {"noop": NoOp()}
    return Experiment(
        f"{work.calls} calls, no delay, {work.in_flight} in flight",
        f"{work.episodes} episodes. {_COST_METHOD} A no-op workflow has the six activities of "
        "Perdure's episode, all empty, with the model's on a second queue.",
        {name: (partial(measure.cost, who), work) for name, who in contenders.items()},
        [
            Bar("CPU over Inspect", "at most", 2, _CPU("inspect")),
            Bar("GB of RSS", "under", 0.6, value("peak_rss_gb", "perdure")),
        ],
    )


def long(quick: bool) -> Experiment:
    work = Work(4, 40, 0, in_flight=2) if quick else Work(96, 40, 0, in_flight=32)
    return Experiment(
        f"{work.calls} calls, no delay, {work.in_flight} in flight",
        f"{work.episodes} episodes. {_COST_METHOD}",
        {name: (partial(measure.cost, who), work) for name, who in _RUNNERS.items()},
        [Bar("CPU over Gym", "at most", 1.25, _CPU("gym"))],
    )


def rate(quick: bool) -> Experiment:
    work = Work(4, 5, 0.2, in_flight=2) if quick else Work(128, 20, 1, in_flight=64)
    return Experiment(
        f"{work.calls} calls of {work.delay:g} s, {work.in_flight} in flight",
        f"{work.episodes} episodes, timed from the first call to the last answer. At the ideal "
        "rate, every episode in flight is always in a model call.",
        {name: (partial(measure.rate, who), work) for name, who in _RUNNERS.items()},
        [Bar("Rate over Gym", "at least", 0.95, ratio("percent_of_ideal", "perdure", "gym"))],
    )


def resume(quick: bool) -> Experiment:
    work = Work(2, 20, 1, in_flight=2) if quick else Work(64, 20, 3, in_flight=64)
    return Experiment(
        f"A resume with {work.in_flight} in flight",
        "Seconds from giving the command to the next model call: in a new folder, and after every "
        f"process has been killed in the middle of {work.delay:g} s calls. Each is the median of "
        f"{measure.RESUMES}.",
        {"perdure": (measure.resumed, work)},
        [Bar("Resume over a cold start", "at most", 1.3, value("resume_over_cold", "perdure"))],
    )


def busy(quick: bool) -> Experiment:
    work = Work(8, 5, 0.2, None, slots=2) if quick else Work(256, 5, 5, None, slots=64)
    return Experiment(
        f"{work.delay:g} s calls, a server with {work.slots} slots",
        f"{work.episodes} episodes of {work.calls} calls, on default settings. The steady window "
        f"runs from the first answer until only {work.slots} episodes are unfinished. A slot is "
        "busy while it holds a call that is then answered.",
        {"perdure": (partial(measure.busy, Perdure()), work)},
        [Bar("Percent of slot time busy", "at least", 97, value("percent_busy", "perdure"))],
    )


def kills(quick: bool) -> Experiment:
    work = Work(4, 4, 0.5, in_flight=2) if quick else Work(40, 20, 0.4, in_flight=8)
    # A checkpoint keeps a core busy for longer than a call, so each episode needs its own core.
    narrow = replace(work, episodes=2 if quick else 4, in_flight=2)
    over = partial(ratio, "right_per_model_second", "perdure")
    return Experiment(
        f"{work.calls}-call episodes, killed again and again",
        f"{work.episodes} episodes, {work.in_flight} in flight ({narrow.episodes} and "
        f"{narrow.in_flight} with Inspect's checkpoints), {work.delay:g} s a call. Every process "
        "is killed and the command given again, until the work is done. All get the same "
        f"exponential intervals (seed {schedule.SEED}, mean {work.calls * work.delay:g} s), each "
        "counted from the first model call after a start. Model-seconds are the time that the "
        "model held any call, until it answered or the caller died. The ideal runners are "
        "computed from the same intervals. A checkpoint takes longer than one of these calls, so "
        "an episode with checkpoints meets more kills here than it would on slower calls.",
        {
            "perdure": (partial(measure.killed, Perdure()), work),
            "gym": (partial(measure.killed, Gym()), work),
            "inspect": (partial(measure.killed, Inspect("eval-set")), work),
            "inspect-checkpoint": (partial(measure.killed, Inspect("eval-set", True)), narrow),
            "ideal-restart": (partial(measure.killed_ideal, resumes=False), work),
            "ideal-resume": (partial(measure.killed_ideal, resumes=True), work),
        },
        [
            Bar("Yield over Gym", "at least", 2, over("gym")),
            Bar("Yield over Inspect", "at least", 2, over("inspect")),
            # A peer that overruns an interval by a hair loses an episode, which would flatter us.
            Bar("Yield over an ideal restart", "at least", 1.5, over("ideal-restart")),
        ],
    )


def scaling(quick: bool) -> Experiment:
    each = Work(3, 5, 0.3, None, slots=1) if quick else Work(16, 5, 1, None, slots=4)
    parts = {
        f"workers-{n}": (partial(measure.scaled, n), replace(each, episodes=n * each.episodes))
        for n in (1, 2, 4)
    }
    linear = {n: ratio("calls_per_second", f"workers-{n}", "workers-1", 100 / n) for n in (2, 4)}
    return Experiment(
        "1, 2 and 4 model workers",
        f"One episode worker. Each model worker has {each.slots} slots and a server of its own "
        f"with as many, and adds {each.episodes} episodes of {each.calls} calls of "
        f"{each.delay:g} s. The rate is taken from the first answer until only as many episodes "
        "are unfinished as there are slots.",
        parts,
        [Bar(f"Percent of linear, {n} workers", "at least", 90, of) for n, of in linear.items()],
    )


def crowd(quick: bool) -> Experiment:
    # A call has to outlast the starting of all the episodes, or they are never all in flight.
    few, many, delay = (2, 20, 2) if quick else (200, 2000, 90)
    works = {f"flight-{n}": Work(n, 1, delay, in_flight=n) for n in (few, many)}

    def faults(rows: Rows) -> float:
        kinds = "retries", "calls_paid_again", "calls_cut_off"
        timeouts = "activity_timeouts", "workflow_task_timeouts"
        return sum(rows[f"flight-{many}"][kind] for kind in kinds + timeouts)

    return Experiment(
        f"{few} and {many:,} in flight on slow calls",
        f"All episodes are admitted at once, and each makes one call of {delay} s. Most in flight "
        "is the most calls that the model held at once. CPU is the whole run's, start-up "
        "included. Time-outs are read from every episode's history.",
        {name: (measure.crowded, work) for name, work in works.items()},
        [
            Bar("Time-outs, retries and lost calls", "at most", 0, faults),
            Bar("Most in flight", "at least", many, value("most_in_flight", f"flight-{many}")),
        ],
    )


EXPERIMENTS = {
    make.__name__: make for make in (cost, long, rate, busy, kills, resume, scaling, crowd)
}
