"""What the scripted model wrote down, and the figures that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Call:
    """A call holds a slot from `began` to `ended`. Time spent queueing for the slot is outside."""

    episode: int
    step: int
    began: float
    ended: float
    answered: bool


@dataclass(frozen=True)
class Ledger:
    calls: list[Call]

    @property
    def answers(self) -> list[Call]:
        return [call for call in self.calls if call.answered]

    @property
    def cut_off(self) -> int:
        return len(self.calls) - len(self.answers)

    @property
    def paid_again(self) -> int:
        return len(self.answers) - len({(call.episode, call.step) for call in self.answers})

    @property
    def model_seconds(self) -> float:
        """A call that was cut off counts until its caller hung up."""
        return sum(call.ended - call.began for call in self.calls)

    @property
    def span(self) -> float:
        """Seconds from the first call to the last answer."""
        return max(call.ended for call in self.answers) - min(call.began for call in self.calls)

    @property
    def most_in_flight(self) -> int:
        """The most episodes that were between their first call and their last at one time."""
        edges = [edge for a, b in self._lives() for edge in ((a, 1), (b, -1))]
        return max(accumulate(change for _, change in sorted(edges)))

    def steady_window(self, slots: int) -> tuple[float, float]:
        """From the first answer until only as many episodes are unfinished as there are slots."""
        endings = sorted(ended for _, ended in self._lives())
        return min(call.ended for call in self.answers), endings[-slots - 1]

    def busy_share(self, slots: int) -> float:
        """The share of the steady window's slot time that went to calls that were answered."""
        start, end = self.steady_window(slots)
        busy = sum(max(0, min(call.ended, end) - max(call.began, start)) for call in self.answers)
        return busy / (slots * (end - start))

    def _lives(self) -> Iterable[tuple[float, float]]:
        lives: dict[int, tuple[float, float]] = {}
        for call in self.calls:
            began, ended = lives.get(call.episode, (call.began, call.ended))
            lives[call.episode] = min(began, call.began), max(ended, call.ended)
        return lives.values()
