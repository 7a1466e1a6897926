"""Where a run's time went, and what its crashes cost."""

from collections import Counter
from dataclasses import dataclass, field

from perdure.journal.inherit import since_restart
from perdure.journal.record import Record


@dataclass
class Costs:
    seconds: dict[str, float] = field(default_factory=dict)
    steps: Counter[str] = field(default_factory=Counter)
    interrupted: int = 0
    """Episodes that a runner without a journal would have had to begin again."""
    kept: int = 0
    repeated: int = 0
    tokens_saved: int = 0

    def add(self, records: list[Record]) -> None:
        """An episode's. What it took over from a parent was neither spent nor saved here."""
        first = max((n + 1 for n, record in enumerate(records) if record.branch), default=0)
        for record in records[first:]:
            self.seconds[record.step] = self.seconds.get(record.step, 0) + record.seconds
            self.steps[record.step] += 1
        stands = len(records) - len(since_restart(records))
        breaks = [
            n
            for n, r in enumerate(records)
            if r.crashes or r.lost or (r.step == "outcome" and n < len(records) - 1)
        ]
        if not breaks:
            return
        kept = [r for r in records[max(first, stands) : breaks[-1]] if _is_work(r)]
        caught_up = [r for r in records[max(stands, breaks[-1]) :] if r.replayed]
        rebuilds = [n for n, record in enumerate(records) if record.rebuilt]
        replays = sum(
            r.step == "tool" and _is_work(r) for n in rebuilds for r in since_restart(records[:n])
        )
        thrown_away = sum(map(_is_work, records[:stands])) - sum(r.replayed for r in records)
        self.interrupted += 1
        self.kept += len(kept + caught_up)
        self.repeated += (
            sum(r.crashes + bool(r.lost) for r in records) + replays + max(thrown_away, 0)
        )
        for reply in filter(None, (record.reply for record in kept + caught_up)):
            self.tokens_saved += (reply.details.get("usage") or {}).get("total_tokens", 0)


def _is_work(record: Record) -> bool:
    return bool(record.reply) or (record.step == "tool" and not record.lost)
