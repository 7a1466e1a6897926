"""Judges a run by the ledger and the output rows alone. It knows nothing of Perdure's insides.

The ledger is a list of events, each a mapping with a `what`:

    began     `pid` began the work of `step` in `task`
    sampled   the model sent `sample` for `step`, having been shown the samples in `history`
    recorded  `step` of `task` is on disk
    opened    the environment made the outside resource named after `task`; `closed` released it
    verified  the verifier saw `state` and gave `reward`
    fault     something was killed, frozen or broken, until the next `healed`
    thawed    the frozen `pid` was let go, with whatever it had been about to do
    held      the worker that has `task` is kept inside its step, until `released`
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass
class Report:
    problems: dict = field(default_factory=lambda: defaultdict(list))
    faults: int = 0
    paid_again: int = 0
    """Answers less distinct calls, counting only answers to callers that were still there."""
    retried: int = 0
    """Steps that were begun more than once, which shows that the faults struck something."""
    exposed: int = 0
    """The sum, over faults, of the episodes in flight."""


def check(ledger, rows, rewards):
    """`rewards` has the reward that each task gets when nothing goes wrong."""
    report = Report(faults=sum(event["what"] == "fault" for event in ledger))
    outcomes = defaultdict(list)
    for row in rows:
        outcomes[row["number"]].append(row)
    for task in outcomes.keys() - rewards.keys():
        report.problems["doubled"].append(f"task {task} is not in the dataset")
    for task, story in _stories(ledger, rewards).items():
        found = [
            *_repeats(story, report),
            *_overtakings(story),
            *_outcome(story, outcomes[task], rewards[task]),
            *_leaks(story, outcomes[task]),
        ]
        for kind, detail in found:
            report.problems[kind].append(f"task {task}: {detail}")
    return report


def _stories(ledger, tasks):
    """Each task's events, with the faults that overlap its life."""
    last = {event["task"]: n for n, event in enumerate(ledger) if "task" in event}
    stories, live, ongoing = {task: [] for task in tasks}, set(), []
    for n, event in enumerate(ledger):
        if event["what"] in ("fault", "thawed", "healed"):
            ongoing = [] if event["what"] == "healed" else [*ongoing, event]
            for task in live:
                stories[task].append(event)
        elif (task := event.get("task")) in stories:
            stories[task] += [event] if stories[task] else [*ongoing, event]
            live.add(task) if n < last[task] else live.discard(task)
    return stories


def _repeats(story, report):
    """A fault excuses one more attempt, at the step then in flight or just being handed out."""
    recorded, order, thawed, excuses, ongoing = set(), [], set(), [], False
    for event in story:
        what, step = event["what"], event.get("step")
        if what in ("fault", "healed"):
            ongoing = what == "fault"
            excuses += [len(order)] * ongoing
        elif what == "thawed":
            thawed.add(event["pid"])
        elif what == "recorded":
            recorded.add(step)
        elif what == "began" and step not in order and step not in recorded:
            order.append(step)
            excuses = [len(order)] if ongoing else [n for n in excuses if n >= len(order) - 1]
        # A step that has a successor was recorded, whether or not we heard about that.
        elif what == "began" and (step in recorded or step != order[-1]):
            if event["pid"] not in thawed:
                yield "repeated", f"{step} was done again after it was recorded"
            thawed.discard(event["pid"])
        elif what == "began":
            if not excuses:
                yield "wasted", f"{step} was begun again with no fault to explain it"
            excuses = excuses[1:]
            report.retried += 1
    answers = Counter(event["step"] for event in story if event["what"] == "sampled")
    report.exposed += sum(event["what"] == "fault" for event in story)
    report.paid_again += answers.total() - len(answers)


def _overtakings(story):
    held = False
    for event in story:
        held = event["what"] == "held" or (held and event["what"] != "released")
        if held and event["what"] == "began":
            yield "doubled", f"{event['step']} was begun while another worker had the episode"


def _outcome(story, rows, reward):
    if len(rows) != 1:
        yield ("doubled" if rows else "lost"), f"it has {len(rows)} rows"
        return
    if (got := rows[0].get("reward")) != reward:
        yield "mis-scored", f"its reward is {got}, not {reward}"
        return
    samples = _samples(rows[0]["response"]["output"])
    sent = [event["history"] + [event["sample"]] for event in story if event["what"] == "sampled"]
    if not samples or any(samples[: n + 1] not in sent for n in range(len(samples))):
        yield "mis-scored", f"its transcript {samples} is not one that the model wrote"
    results = [item["output"] for item in rows[0]["response"]["output"] if "output" in item]
    if results != samples[:-1]:
        yield "mis-scored", f"its tool results are {results}, for the calls {samples[:-1]}"
    if (told := (rows[0]["perdure"]["termination"], rows[0]["perdure"]["turns"])) != (
        "completed",
        len(samples),
    ):
        yield "mis-scored", f"its row says {told}, but the model finished in {len(samples)} turns"
    life = [event["what"] for event in story if event["what"] in ("closed", "verified")]
    if life[:1] == ["closed"]:
        yield "mis-scored", "it was closed before it was verified"
    verdicts = [(e["state"], e["reward"]) for e in story if e["what"] == "verified"]
    if not verdicts or any(verdict != (samples[:-1], reward) for verdict in verdicts):
        yield "mis-scored", f"the verifier saw {verdicts} after the calls {samples[:-1]}"


def _samples(output):
    """Each of the model's replies carries its sample: as a call's id, or as the last words."""
    return [
        item["call_id"] if item["type"] == "function_call" else item["content"][0]["text"]
        for item in output
        if item["type"] != "function_call_output"
    ]


def _leaks(story, rows):
    life = [event["what"] for event in story if event["what"] in ("opened", "closed")]
    reported = any(row["perdure"].get("left_open") for row in rows)
    if reported and life[-1:] == ["closed"]:
        yield "left open", "its row says so, though it was closed"
    if life and life[-1] == "opened" and not reported:
        yield "left open", "its resource was never closed, and no row says so"
