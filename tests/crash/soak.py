"""The long plan: python -m tests.crash.soak [SEED [KILLS]]"""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.crash import faults
from tests.crash.world import World

SPACING = 9
PROBLEMS = ("lost", "doubled", "mis-scored", "repeated", "wasted", "left open")


def soak(seed, kills, shared):
    # A self-contained command is its own worker, and has no second one to take over from it.
    victims = (*faults.KILLS[:1] * 3, *faults.KILLS) if shared else faults.KILLS[1:]
    plan = faults.kills(seed, random.Random(seed).choices(victims, k=kills))
    plan += (faults.OTHERS + (faults.FREEZES if shared else [])) * 2
    with tempfile.TemporaryDirectory() as folder, World(folder, shared=shared) as world:
        report = world.run(faults.shuffled(seed, plan), spacing=SPACING, seed=seed)
    counts = Counter(fault.action for fault in plan)
    counts["episodes"] = SPACING * (len(plan) + 1)
    counts["kills in all"] = world.kills
    counts["episodes in flight, summed over faults"] = report.exposed
    counts["answered calls paid again"] = report.paid_again
    counts["steps begun again"] = report.retried
    print(f"{'Separate workers' if shared else 'Self-contained'}: {report}", flush=True)
    return counts, dict(report.problems)


def main(seed=1, kills=200):
    print(f"Seed {seed}: {kills} kills, half with separate workers and half self-contained.")
    began = time.monotonic()
    with ProcessPoolExecutor(2) as pool:
        halves = list(pool.map(soak, [seed, seed + 1], [kills // 2] * 2, [True, False]))
    for name in sorted({name for counts, _ in halves for name in counts}):
        print(f"{sum(counts[name] for counts, _ in halves):6} {name}")
    for kind in PROBLEMS:
        found = [detail for _, problems in halves for detail in problems.get(kind, [])]
        print(f"{len(found):6} {kind}", *found[:10], sep="\n         ")
    print(f"It took {(time.monotonic() - began) / 60:.0f} minutes.")
    return any(problems for _, problems in halves)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
