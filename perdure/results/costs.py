"""Where a run's time went, and what its crashes cost."""

from collections import Counter
from dataclasses import dataclass, field

from perdure.journal.inherit import since_restart
from perdure.journal.record import (
    AgentMoved,
    Branched,
    Ended,
    Lost,
    Received,
    Record,
    Seeded,
    ToolRan,
    reply_in,
)


@dataclass
class Costs:
    seconds: dict[str, float] = field(default_factory=dict)
    steps: Counter[str] = field(default_factory=Counter)
    interrupted: int = 0
    """A runner without a journal would have had to restart this many episodes."""
    kept: int = 0
    repeated: int = 0
    tokens_saved: int = 0

    def add(self, records: list[Record]) -> None:
        """Add one episode's costs. What it inherited from a parent was neither spent nor saved."""
        first = max(
            (n + 1 for n, record in enumerate(records) if isinstance(record, Branched)), default=0
        )
        for record in records[first:]:
            self.seconds[record.step] = self.seconds.get(record.step, 0) + record.seconds
            if not isinstance(record, Received):
                self.steps[record.step] += 1
        last_restart = len(records) - len(since_restart(records))
        breaks = [
            n
            for n, r in enumerate(records)
            if r.crashes or isinstance(r, Lost) or (isinstance(r, Ended) and n < len(records) - 1)
        ]
        if not breaks:
            return
        kept = [r for r in records[max(first, last_restart) : breaks[-1]] if _is_work(r)]
        caught_up = [r for r in records[max(last_restart, breaks[-1]) :] if _is_replayed(r)]
        rebuilds = [
            n for n, record in enumerate(records) if isinstance(record, Seeded) and record.rebuilt
        ]
        replays = sum(isinstance(r, ToolRan) for n in rebuilds for r in since_restart(records[:n]))
        thrown_away = sum(map(_is_work, records[:last_restart])) - sum(map(_is_replayed, records))
        self.interrupted += 1
        self.kept += len(kept + caught_up)
        cut_off = sum(r.crashes for r in records) + sum(isinstance(r, Lost) for r in records)
        self.repeated += cut_off + replays + max(thrown_away, 0)
        for reply in filter(None, map(reply_in, kept + caught_up)):
            self.tokens_saved += (reply.details.get("usage") or {}).get("total_tokens", 0)


def _is_work(record: Record) -> bool:
    return bool(reply_in(record)) or isinstance(record, ToolRan)


def _is_replayed(record: Record) -> bool:
    return isinstance(record, AgentMoved) and record.replayed
