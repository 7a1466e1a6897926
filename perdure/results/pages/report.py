"""A run on one page."""

from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

from perdure.core.errors import FaultKind
from perdure.core.text import shorten
from perdure.core.types import EpisodeId
from perdure.journal.journal import Journal
from perdure.journal.run import Result, RunState
from perdure.results.costs import Costs
from perdure.results.metrics import summary
from perdure.results.pages.render import write_page
from perdure.results.transcript import Transcript, transcript

_LONGEST_ENTRY = 4000


async def write_report(journal: Journal, state: RunState, path: Path, most: int) -> None:
    run, costs = state.plan.run, Costs()
    failures = defaultdict[str, list[Result]](list)
    readable = []
    for slot, result in sorted(state.results.items()):
        if failure := result.failure:
            failures[f"{failure.kind} at {failure.step}"].append(result)
        if result.termination != FaultKind.JOURNAL_DAMAGED:
            costs.add(await journal.records(EpisodeId(run, *slot)))
            readable.append(result)
    shown = _of_each_kind(readable, most)

    async def transcripts() -> AsyncIterator[Transcript]:
        for result in shown:
            told = await transcript(journal, EpisodeId(run, *result.slot))
            brief = [
                e._replace(text=shorten(e.text, _LONGEST_ENTRY), images=()) for e in told.entries
            ]
            yield told._replace(entries=brief)

    await write_page(
        path,
        "report.html",
        journal.files(run),
        plan=state.plan,
        figures=summary(state),
        failures=sorted(failures.items(), key=lambda pair: -len(pair[1])),
        costs=costs,
        transcripts=transcripts(),
        shown=len(shown),
    )


def _of_each_kind(results: list[Result], most: int) -> list[Result]:
    """Pick evenly from each ending, with and without a reward, so that rare ones are shown."""
    seen = defaultdict[tuple[str, bool], int](int)
    ranked = []
    for result in results:
        seen[kind := (result.termination, bool(result.reward))] += 1
        ranked.append((seen[kind], result.slot, result))
    return sorted((result for *_, result in sorted(ranked)[:most]), key=lambda result: result.slot)
