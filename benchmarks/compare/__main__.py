"""Runs Perdure, NeMo Gym and Inspect one after another, on one scripted model and the same work."""

import argparse
import asyncio
import compileall
import json
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.compare import chart, install, isolation, machine, tables
from benchmarks.compare.experiments import EXPERIMENTS, Experiment
from benchmarks.compare.family import Failed
from perdure.workers.programs import find_program

ROOT = Path(__file__).parents[2]


def parse() -> tuple[argparse.Namespace, dict[str, Experiment]]:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="EXPERIMENT", help=f"of {', '.join(EXPERIMENTS)}; default all")
    add("--only", metavar="A,B", help="run just these contenders, and save nothing")
    add("--quick", action="store_true", help="tiny sizes, to check the harness; saves nothing")
    add(
        "--json", type=Path, help="merge into this file, whatever else is said, with a chart beside"
    )
    add("--report", action="store_true", help="run nothing: print and draw the saved results")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(EXPERIMENTS):
        parser.error(f"no experiment {', '.join(unknown)}. Choose from {', '.join(EXPERIMENTS)}.")
    chosen = {name: EXPERIMENTS[name](flags.quick) for name in flags.names or EXPERIMENTS}
    known = {name for experiment in chosen.values() for name in experiment.parts}
    if not (flags.json or flags.only or flags.quick):
        flags.json = ROOT / "docs/comparison.json"
    flags.only = set(flags.only.split(",")) if flags.only else known
    if unknown := flags.only - known:
        parser.error(f"no contender {', '.join(unknown)}. Choose from {', '.join(sorted(known))}.")
    if flags.report and not (flags.json and flags.json.exists()):
        parser.error("there are no saved results to report.")
    return flags, {name: one for name, one in chosen.items() if flags.only & set(one.parts)}


def prepare(contenders: set[str]) -> None:
    """Everything that needs the network, or that a first run would otherwise pay for."""
    asyncio.run(find_program("temporal", "temporalio-cli"))
    for peer in install.PEERS:
        if any(name.startswith(peer) for name in contenders):
            install.install(peer)
    for source in ("perdure", "perdure/activities", "perdure/workers", "perdure/workflows"):
        compileall.compile_dir(ROOT / source, quiet=1)


def run(experiment: Experiment, only: set[str]) -> dict[str, Any]:
    """A contender that fails is reported as such, and the others still run."""
    rows, failed = {}, {}
    parts = {name: part for name, part in experiment.parts.items() if name in only}
    for name, (measure, work) in parts.items():
        began, folder = time.monotonic(), Path(tempfile.mkdtemp(prefix=f"compare-{name}-"))
        try:
            rows[name] = measure(work, folder)
            shutil.rmtree(folder)
        except Exception as error:
            failed[name] = str(error) if isinstance(error, Failed) else type(error).__name__
            print(f"{traceback.format_exc()}Its logs are in {folder}", file=sys.stderr)
        print(f"{experiment.title}: {name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return {
        "title": experiment.title,
        "method": experiment.method,
        "work": {name: asdict(work) for name, (_, work) in parts.items()},
        "rows": rows,
        "failed": failed,
        "bars": [bar.judge(rows) for bar in experiment.bars],
    }


def save(path: Path, name: str, result: dict[str, Any]) -> None:
    results = (json.loads(path.read_text()) if path.exists() else {}) | {name: result}
    ordered = {name: results[name] for name in EXPERIMENTS if name in results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(ordered, indent=2) + "\n")


def main() -> int:
    flags, experiments = parse()
    failed = False
    if flags.report:
        print(*map(tables.markdown, json.loads(flags.json.read_text()).values()), sep="\n\n")
    elif not isolation.entered():
        prepare(flags.only)
        return isolation.rerun()
    else:
        isolation.raise_loopback()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        # Each call in flight is an open file, in the model and in its caller.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        measured_on = machine.describe()
        for name, experiment in experiments.items():
            result = run(experiment, flags.only) | {"machine": measured_on}
            failed |= bool(result["failed"])
            print(tables.markdown(result), end="\n\n", flush=True)
            if flags.json:
                save(flags.json, name, result)
    if flags.json:
        chart.draw(json.loads(flags.json.read_text()), flags.json.with_suffix(".svg"))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
