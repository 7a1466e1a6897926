"""How often the 95% interval holds the true mean, over 2,000 simulated runs of each setting."""

import random
import statistics
from itertools import product

from perdure.results.estimates import estimate

RUNS = 2000
KINDS, TASKS, REPEATS = ("binary", "graded"), (10, 20, 50, 200), (1, 4, 16)
MEANS, LIKENESS = (0.1, 0.3, 0.5, 0.7, 0.9), (0.2, 0.6)


def coverage(kind: str, tasks: int, repeats: int, mean: float, likeness: float) -> float:
    """In percent. `likeness` is the correlation between two binary repeats of a task."""
    draw = random.Random(f"{kind} {tasks} {repeats} {mean} {likeness}")
    weight = 1 / likeness - 1

    def task() -> list[float]:
        own = draw.betavariate(mean * weight, (1 - mean) * weight)
        if kind == "binary":
            return [float(draw.random() < own) for _ in range(repeats)]
        return [draw.betavariate(4 * own + 1e-9, 4 * (1 - own) + 1e-9) for _ in range(repeats)]

    intervals = (estimate([task() for _ in range(tasks)]).interval for _ in range(RUNS))
    return 100 * sum(low <= mean <= high for low, high in filter(None, intervals)) / RUNS


def main() -> None:
    print("| Rewards | Tasks | Mean coverage | Least | Most | Under 93% | Over 97% |")
    print("|---|---|---|---|---|---|---|")
    misses = []
    for kind, tasks in product(KINDS, TASKS):
        found = {rest: coverage(kind, tasks, *rest) for rest in product(REPEATS, MEANS, LIKENESS)}
        shares = found.values()
        print(
            f"| {kind} | {tasks} | {statistics.fmean(shares):.1f}% | {min(shares):.1f}% "
            f"| {max(shares):.1f}% | {sum(s < 93 for s in shares)} of {len(shares)} "
            f"| {sum(s > 97 for s in shares)} of {len(shares)} |",
            flush=True,
        )
        misses += [(kind, tasks, *rest, s) for rest, s in found.items() if not 93 <= s <= 97]
    print("\nOutside 93 to 97%: rewards, tasks, repeats, mean, likeness, coverage")
    for miss in misses:
        print(*miss)


if __name__ == "__main__":
    main()
