"""A run's figures. Only scored, unmasked episodes are measured; the rest are counted."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from perdure.gym.results import SERVER
from perdure.journal.run import Result, RunState
from perdure.types import Json

_ALWAYS = ("reward", "input_tokens", "output_tokens", "total_tokens", "turns")


def summary(state: RunState) -> Json:
    results = list(state.results.values())
    measured = _measured(state)
    rewards = _column(measured, "reward")
    failed = [result for result in results if result.failure]
    masked = sum(result.masked for result in results)
    ended = Counter(result.termination for result in results if not result.failure)
    return {
        "run": state.plan.run,
        "episodes": state.plan.episodes,
        "scored": len(measured),
        "masked": masked,
        "unverified": len(results) - len(measured) - masked - len(failed),
        "failed": len(failed),
        "running": len(state.running),
        "pending": state.pending,
        "left_open": sum(result.left_open for result in results),
        "mean_reward": _statistics(rewards).get("mean"),
        "std_reward": _statistics(rewards).get("std"),
        "pass_at_k": {str(k): share for k, share in _pass_at_k(measured).items()},
        "input_tokens": int(sum(_column(results, "input_tokens"))),
        "output_tokens": int(sum(_column(results, "output_tokens"))),
        "terminations": dict(ended.most_common()),
        "failures": dict(Counter(result.termination for result in failed).most_common()),
    }


def aggregate_metrics(state: RunState) -> list[Json]:
    """The content of rollouts_aggregate_metrics.json."""
    measured, plan = _measured(state), state.plan
    tasks = _grouped(measured, lambda result: result.index)
    repeats = _grouped(measured, lambda r: plan.rollout_index(r.copy_number, r.slot[1]))
    by_repeat = [
        {"_ng_rollout_index": index, "num_rollouts": len(group), **_described(group)}
        for index, group in repeats.items()
    ]
    overall = _described(measured)
    key_metrics = {key: value for key, value in overall.items() if key.startswith("mean/")}
    for key in key_metrics:
        spread = _statistics([repeat[key] for repeat in by_repeat if key in repeat])
        overall |= {f"{name}_across_repeats/{key}": value for name, value in spread.items()}
    passes = {f"pass@{k}/accuracy": 100 * share for k, share in _pass_at_k(measured).items()}
    overall |= passes | {"num_repeats": len(repeats)}
    if masked := [result for result in state.results.values() if result.masked]:
        overall |= {
            "coverage/measured_rollouts": len(measured),
            "coverage/masked_rollouts": len(masked),
            "coverage/measured_tasks": len(tasks),
            "coverage/fully_masked_tasks": len({result.index for result in masked} - tasks.keys()),
        }
    entry = {
        "agent_ref": {"name": plan.recipe.agent.type},
        "_ng_environment_server": SERVER,
        "agent_metrics": overall,
        "key_metrics": key_metrics | passes,
        "group_level_metrics": [
            {"_ng_task_index": index, "num_rollouts": len(group), **_described(group)}
            for index, group in tasks.items()
        ],
        "repeat_level_metrics": by_repeat,
        "perdure": summary(state),
    }
    return [entry]


def _measured(state: RunState) -> list[Result]:
    results = (state.results[slot] for slot in sorted(state.results))
    return [result for result in results if result.reward is not None and not result.masked]


def _grouped(results: Iterable[Result], key: Callable[[Result], int]) -> dict[int, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return dict(sorted(groups.items()))


def _column(results: Iterable[Result], field: str) -> list[float]:
    values = (r.reward if field == "reward" else r.numbers.get(field) for r in results)
    return [value for value in values if value is not None]


def _described(results: Sequence[Result]) -> Json:
    fields = dict.fromkeys([*_ALWAYS, *(field for result in results for field in result.numbers)])
    return {
        f"{name}/{field}": value
        for field in fields
        for name, value in _statistics(_column(results, field)).items()
    }


def _statistics(values: Sequence[float]) -> dict[str, float]:
    if not values:
        return {}
    mean = statistics.fmean(values)
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1 or 1)
    middle = statistics.median(values)
    return {
        "mean": mean,
        "max": max(values),
        "min": min(values),
        "median": middle,
        "std": deviation,
    }


def _pass_at_k(measured: Sequence[Result]) -> dict[int, float]:
    """Gym's rule. Tasks with fewer than k measured episodes are left out of pass@k."""
    tasks = [_column(group, "reward") for group in _grouped(measured, lambda r: r.index).values()]
    most = max(map(len, tasks), default=0)
    ks = [k for k in range(1, most + 1) if k <= 16 or k == most or k.bit_count() == 1]
    return {k: statistics.fmean(_passes(t, k) for t in tasks if len(t) >= k) for k in ks}


def _passes(rewards: list[float], k: int) -> float:
    if set(rewards) <= {0, 1}:
        return 1 - math.comb(rewards.count(0), k) / math.comb(len(rewards), k)
    return max(rewards[:k])
