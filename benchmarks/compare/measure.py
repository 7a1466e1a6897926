"""One contender's part in each experiment. Each function returns a row of figures."""

import asyncio
import re
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.compare import schedule
from benchmarks.compare.contenders import PERDURE, Contender, Perdure, Process
from benchmarks.compare.family import Failed, Family
from benchmarks.compare.ledger import Ledger
from benchmarks.compare.stub import Stub
from benchmarks.compare.timeouts import count_timeouts
from benchmarks.compare.work import Work

Row = dict[str, float]
RESUMES = 5


@dataclass(frozen=True)
class Run:
    ledger: Ledger
    seconds: float
    cpu_seconds: float
    memory: Row


def cost(contender: Contender, work: Work, folder: Path) -> Row:
    """All-in figures: the whole run less a run of one episode, which is what starting costs."""
    whole = _fault_free(contender, work, folder)
    (folder / "one").mkdir()
    one = _fault_free(contender, replace(work, episodes=1), folder / "one")
    # A no-op workflow calls no model, so it has no such window.
    window = (
        {"window_episodes_per_second": work.episodes / whole.ledger.span}
        if whole.ledger.calls
        else {}
    )
    return {
        "cpu_ms_per_episode": 1000 * (whole.cpu_seconds - one.cpu_seconds) / (work.episodes - 1),
        "episodes_per_second": (work.episodes - 1) / (whole.seconds - one.seconds),
        **window,
        **whole.memory,
        "one_episode_seconds": one.seconds,
        "one_episode_cpu_seconds": one.cpu_seconds,
    }


def rate(contender: Contender, work: Work, folder: Path) -> Row:
    assert work.in_flight
    achieved = work.episodes / _fault_free(contender, work, folder).ledger.span
    ideal = work.in_flight / (work.calls * work.delay)
    return {"episodes_per_second": achieved, "percent_of_ideal": 100 * achieved / ideal}


def busy(contender: Contender, work: Work, folder: Path) -> Row:
    assert work.slots
    ledger = _fault_free(contender, work, folder).ledger
    start, end = ledger.steady_window(work.slots)
    return {
        "percent_busy": 100 * ledger.busy_share(work.slots),
        "window_seconds": end - start,
        "most_in_flight": ledger.most_in_flight,
    }


def killed(contender: Contender, work: Work, folder: Path) -> Row:
    """Kill everything and start it again, over and over, until the work is done."""
    work.write(folder / "tasks.jsonl")
    lives, kills = schedule.intervals(work.calls * work.delay), 0
    with Stub(work.calls, work.delay) as model:
        with Family(folder) as family:
            while not _finishes_within(next(lives), contender, family, work, model):
                family.kill()
                kills += 1
        ledger = model.ledger()
    return _yield(work, contender.right(folder), ledger.model_seconds, kills) | _waste(ledger)


def resumed(work: Work, folder: Path) -> Row:
    colds, resumes = [], []
    for number in range(RESUMES):
        (here := folder / str(number)).mkdir()
        work.write(here / "tasks.jsonl")
        with Stub(work.calls, work.delay) as model, Family(here) as family:
            for times in (colds, resumes):
                began = time.monotonic()
                Perdure().start(family, work, model.url)
                family.until(partial(model.first_call_after, began))
                times.append(model.first_call_after(began) - began)
                time.sleep(1.5 * work.delay)
                family.kill()
    cold, resume = statistics.median(colds), statistics.median(resumes)
    return {"cold_seconds": cold, "resume_seconds": resume, "resume_over_cold": resume / cold}


def killed_ideal(work: Work, _: Path, *, resumes: bool) -> Row:
    """Computed, not run. The episodes in flight move in step, so one lane stands for all."""
    assert work.in_flight
    lives, in_lane = schedule.intervals(work.calls * work.delay), work.episodes // work.in_flight
    seconds, kills = schedule.ideal(lives, in_lane, work.calls, work.delay, resumes=resumes)
    return _yield(work, work.episodes, seconds * work.in_flight, kills)


def scaled(workers: int, work: Work, folder: Path) -> Row:
    """Separate processes on shared queues, with a server for each model worker."""
    assert work.slots
    work.write(folder / "tasks.jsonl")
    with ExitStack() as stack:
        models = [
            stack.enter_context(Stub(work.calls, work.delay, work.slots)) for _ in range(workers)
        ]
        with Family(folder) as family:
            family.start("up", *PERDURE, "up")
            family.until(lambda: re.search("PERDURE_STORE=.*\n", family.output("up")))
            env = dict(re.findall(r"export (\w+)=(\S+)", family.output("up")))
            family.start("workers", *PERDURE, "worker", "episodes", **env)
            for model in models:
                flags = "--model-url", model.url, "--slots", work.slots
                family.start("workers", *PERDURE, "worker", "model", *flags, **env)
            family.until(lambda: family.output("workers").count("Serving") > workers)
            run = Perdure().start(family, work, None, **env)
            family.until(lambda: _done(run))
        ledger = Ledger([call for model in models for call in model.ledger().calls])
    _check_scores(Perdure(), work, folder)
    share = ledger.busy_share(workers * work.slots)
    return {
        "calls_per_second": share * workers * work.slots / work.delay,
        "percent_busy": 100 * share,
    }


def crowded(work: Work, folder: Path) -> Row:
    run = _fault_free(Perdure(), work, folder)
    notes = [row["perdure"] for row in Perdure().rows(folder)]
    with Family(folder):
        episodes = [note["episode_id"] for note in notes]
        timeouts = asyncio.run(count_timeouts(folder / ".perdure", episodes))
    return {
        "most_in_flight": run.ledger.most_in_flight,
        "retries": sum(note["retries"] for note in notes),
        **_waste(run.ledger),
        **timeouts,
        "seconds": run.seconds,
        "cpu_seconds": run.cpu_seconds,
        "cpu_ms_per_episode": 1000 * run.cpu_seconds / work.episodes,
        **run.memory,
    }


def _fault_free(contender: Contender, work: Work, folder: Path) -> Run:
    work.write(folder / "tasks.jsonl")
    with Stub(work.calls, work.delay, work.slots) as model:
        with Family(folder) as family:
            began = time.monotonic()
            run = contender.start(family, work, model.url)
            family.until(lambda: _done(run))
            seconds = time.monotonic() - began
        ledger = model.ledger()
    _check_scores(contender, work, folder)
    memory = {"peak_rss_gb": family.peak_rss / 1e9, "peak_pss_gb": family.peak_pss / 1e9}
    return Run(ledger, seconds, family.cpu_seconds, memory)


def _finishes_within(
    life: float, contender: Contender, family: Family, work: Work, model: Stub
) -> bool:
    """Starting up is not work: the clock runs from the first model call."""
    began = time.monotonic()
    run = contender.start(family, work, model.url)
    family.until(lambda: _done(run) or model.first_call_after(began))
    if first_call := model.first_call_after(began):
        family.until(lambda: _done(run) or time.monotonic() > first_call + life)
    return _done(run)


def _done(run: Process) -> bool:
    return run.poll() == 0


def _check_scores(contender: Contender, work: Work, folder: Path) -> None:
    if (right := contender.right(folder)) != work.episodes:
        raise Failed(f"only {right} of {work.episodes} episodes scored 1")


def _yield(work: Work, right: int, model_seconds: float, kills: int) -> Row:
    return {
        "right_per_model_second": right / model_seconds,
        "percent_useful": 100 * right * work.calls * work.delay / model_seconds,
        "right": right,
        "model_seconds": model_seconds,
        "kills": kills,
    }


def _waste(ledger: Ledger) -> Row:
    return {"calls_paid_again": ledger.paid_again, "calls_cut_off": ledger.cut_off}
