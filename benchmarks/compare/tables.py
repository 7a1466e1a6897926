"""An experiment's results as Markdown."""

from collections.abc import Iterable
from typing import Any

_NAMES = {
    "perdure": "Perdure",
    "gym": "NeMo Gym",
    "inspect": "Inspect",
    "inspect-checkpoint": "Inspect, checkpoint each turn",
    "noop": "No-op workflow",
    "ideal-restart": "Ideal restart from zero",
    "ideal-resume": "Perfect runner",
    "workers": "Perdure, model workers: {}",
    "flight": "Perdure, {} in flight",
}
_ACRONYMS = {"cpu", "rss", "pss", "gb"}
VERDICTS = {True: "met", False: "MISSED", None: "not run"}


def label(contender: str) -> str:
    kind, _, size = contender.rpartition("-")
    return _NAMES.get(contender) or _NAMES[kind].format(size)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:#.3g}"


def markdown(result: dict[str, Any]) -> str:
    rows = result["rows"]
    figures = list(dict.fromkeys(figure for row in rows.values() for figure in row))
    measured = _table(
        ["Contender", *map(_heading, figures)],
        ([label(name), *(number(row.get(f)) for f in figures)] for name, row in rows.items()),
    )
    judged = _table(
        ["Figure", "Measured", "Bar", "Verdict"],
        ([b["claim"], number(b["value"]), b["bar"], VERDICTS[b["met"]]] for b in result["bars"]),
    )
    failures = [f"{label(name)} FAILED: {cause}." for name, cause in result["failed"].items()]
    return "\n\n".join([f"## {result['title']}", result["method"], measured, judged, *failures])


def _heading(figure: str) -> str:
    words = " ".join(word.upper() if word in _ACRONYMS else word for word in figure.split("_"))
    return words[0].upper() + words[1:]


def _table(head: list[str], body: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *body])
