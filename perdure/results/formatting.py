"""Figures as the terminal and the report show them."""

from collections.abc import Sequence


def figure(number: float) -> str:
    return f"{number:.3f}" if abs(number) < 1e9 else f"{number:.3e}"


def interval(bounds: Sequence[float]) -> str:
    return f"95% interval {figure(bounds[0])} to {figure(bounds[1])}"
