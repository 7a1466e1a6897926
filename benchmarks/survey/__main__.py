"""python -m benchmarks.survey [SERVER ...]. With no names, it writes gym-servers.md here."""

import asyncio
import logging
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import perdure
from benchmarks.compare import install, isolation
from benchmarks.survey import trial
from benchmarks.survey.shipped import every_server
from perdure.workers.programs import find_program
from tests.interop.real import Gym
from tests.support.model import ScriptedModel

PAGE = Path(__file__).with_name("gym-servers.md")
_OPENING = """# Gym's servers

`make survey` writes this page. It starts each resources server of `nemo-gym` 0.7.0 with its own
shipped settings, offline, without Ray and without the server's own requirements. It then plays up
to five of its example rows. The policy is a script that calls the first tool and answers, and a
judge is a stub with no opinion. So this shows that the protocol works, not that a reward is right.

Of {total} servers, {started} start. Of those, **{runs} run unchanged**: every row gets a score.
"""
_SECTIONS = {
    trial.RUNS: "Run unchanged",
    trial.FAILS: "Start, but a row fails",
    trial.OWN_AGENT: "Start, but Gym drives them with another agent",
    trial.NO_ROWS: "Start, but ship no example rows",
    trial.MODULE: "Need a package that is not installed",
    trial.RAY: "Need Ray",
    trial.NO_START: "Do not start for another reason",
}


async def survey(names: list[str]) -> dict[str, trial.Finding]:
    places = asyncio.Semaphore(5)

    async def one(name: str) -> trial.Finding:
        async with places:
            finding = await trial.trial(name, gym, client, judge.port)
        print(name, *finding, sep="\t", flush=True)
        return finding

    with (
        tempfile.TemporaryDirectory() as folder,
        ScriptedModel(trial.policy) as model,
        ScriptedModel(trial.judge) as judge,
        Gym(folder) as gym,
    ):
        async with perdure.connect(home=f"{folder}/home", model_url=model.url) as client:
            return dict(zip(names, await asyncio.gather(*map(one, names)), strict=True))


def page(findings: dict[str, trial.Finding]) -> str:
    groups = defaultdict(dict)
    for name, finding in findings.items():
        groups[finding.verdict][f"`{name}`"] = finding.detail
    started = sum(len(groups[verdict]) for verdict in list(_SECTIONS)[:4])
    parts = [_OPENING.format(total=len(findings), started=started, runs=len(groups[trial.RUNS]))]
    for verdict, title in _SECTIONS.items():
        if group := groups[verdict]:
            parts.append(f"## {title} ({len(group)})\n\n{_listed(verdict, group)}\n")
    return "\n".join(parts)


def _listed(verdict: str, group: dict[str, str]) -> str:
    if verdict in (trial.FAILS, trial.OWN_AGENT, trial.NO_START):
        safe = str.maketrans({"|": "\\|", "<": "&lt;", "[": "\\["})
        rows = (f"| {name} | {detail.translate(safe)} |" for name, detail in group.items())
        return "\n".join(["| Server | What happens |", "|---|---|", *rows])
    return ", ".join(f"{name} ({detail})" if detail else name for name, detail in group.items())


def main(names: list[str]) -> int:
    if not isolation.entered():
        asyncio.run(find_program("temporal", "temporalio-cli"))
        install.install("gym")
        return isolation.rerun()
    isolation.raise_loopback()
    isolation.require()
    logging.getLogger("perdure").setLevel(logging.CRITICAL)
    findings = asyncio.run(survey(names or every_server()))
    if not names:
        PAGE.write_text(page(findings))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
