"""When the kills come, and what they cost two runners that have no overhead at all."""

import random
from collections.abc import Iterable, Iterator

SEED = 1


def intervals(mean: float) -> Iterator[float]:
    """Seconds of work before each kill, without end."""
    draws = random.Random(SEED)
    while True:
        yield draws.expovariate(1 / mean)


def ideal(
    lives: Iterable[float], episodes: int, calls: int, delay: float, *, resumes: bool
) -> tuple[float, int]:
    """The model-seconds and kills that it takes to play so many episodes, one after another.

    A runner that `resumes` loses only the call in flight. The other loses the whole episode.
    """
    piece, left = (delay, episodes * calls) if resumes else (delay * calls, episodes)
    spent = 0.0
    for kills, life in enumerate(lives):
        if life >= left * piece:
            return spent + left * piece, kills
        spent += life
        left -= int(life / piece)
    raise ValueError("The schedule ends before the work does.")
