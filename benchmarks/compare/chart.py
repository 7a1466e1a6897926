"""The saved results as one picture: a panel for each question, with its verdicts beneath."""

from pathlib import Path
from typing import Any

from benchmarks.compare.tables import VERDICTS, label, number

# Experiment, figure, question, and a word of the claims that are judged on that figure.
_PANELS = [
    ("kills", "percent_useful", "Useful model time, % (more is better)", ""),
    ("rate", "percent_of_ideal", "Share of the ideal rate, % (more is better)", ""),
    ("cost", "cpu_ms_per_episode", "CPU per episode, ms (less is better)", "CPU"),
    ("long", "cpu_ms_per_episode", "CPU per episode, ms (less is better)", "CPU"),
    ("resume", "resume_seconds", "Seconds to the next model call (less is better)", ""),
    ("cost", "peak_rss_gb", "Peak memory, GB (less is better)", "RSS"),
    ("busy", "percent_busy", "Slot time busy, % (more is better)", ""),
    ("scaling", "calls_per_second", "Model calls a second (more is better)", ""),
    ("crowd", "cpu_ms_per_episode", "CPU per episode with start-up, ms", "Time-outs"),
    ("crowd", "peak_rss_gb", "Peak memory, GB (less is better)", "in flight"),
]
_OURS, _PEER, _YARDSTICK = "#2563b0", "#e08a1e", "#b4b9c0"
_COLOURS = {"gym": _PEER, "inspect": _PEER, "noop": _YARDSTICK, "ideal": _YARDSTICK}
_VERDICT_COLOURS = {True: "#1a7f37", False: "#c62828", None: "#666666"}


def draw(results: dict[str, Any], path: Path) -> None:
    # Imported late: it is slow, and a run that saves nothing does without it.
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 9, "svg.hashsalt": "perdure", "svg.fonttype": "none"})
    panels = [(results[name], *rest) for name, *rest in _PANELS if name in results]
    pairs = [panels[n : n + 2] for n in range(0, len(panels), 2)]
    heights = [max(len(result["rows"]) for result, *_ in pair) + 0.5 for pair in pairs]
    figure = Figure((12, 0.25 * sum(heights) + 1.1 * len(pairs) + 0.4), layout="constrained")
    figure.get_layout_engine().set(h_pad=0.12, w_pad=0.15)
    grid = figure.add_gridspec(len(pairs), 2, height_ratios=heights)
    for place, panel in enumerate(panels):
        _panel(figure.add_subplot(grid[place]), max(heights[place // 2] - 0.5, 1), *panel)
    machine = panels[0][0]["machine"]
    figure.supxlabel(
        "Blue: Perdure, Temporal's server included. Orange: peers. Grey: yardsticks. "
        f"One run each, on {machine['cores']} cores of {machine['cpu']}.",
        fontsize=9,
        color="#555555",
    )
    figure.savefig(path, metadata={"Date": None})


def _panel(
    axes: Any, lines: float, result: dict[str, Any], figure: str, question: str, word: str
) -> None:
    values = {name: row[figure] for name, row in result["rows"].items()}
    colours = [_COLOURS.get(name.split("-")[0], _OURS) for name in values]
    bars = axes.barh(list(map(label, values)), list(values.values()), color=colours, height=0.7)
    axes.bar_label(bars, list(map(number, values.values())), padding=3)
    top = max([*values.values(), 100 if "percent" in figure else 1e-9])
    axes.set(xticks=[], xlim=(0, 1.15 * top), ylim=(lines - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.set_title(result["title"], loc="left", fontsize=9, color="#555555")
    above = {"xycoords": "axes fraction", "textcoords": "offset points"}
    axes.annotate(question, (0, 1), (0, 19), fontsize=10, fontweight="bold", **above)
    for line, bar in enumerate(bar for bar in result["bars"] if word in bar["claim"]):
        text = f"{bar['claim']}: {number(bar['value'])} ({bar['bar']}), {VERDICTS[bar['met']]}"
        colour = _VERDICT_COLOURS[bar["met"]]
        axes.annotate(text, (0, 0), (0, -13 * (line + 1)), color=colour, **above)
