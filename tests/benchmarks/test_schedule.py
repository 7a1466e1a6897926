import math
from itertools import islice

import pytest

from benchmarks.compare.schedule import ideal, intervals

pytestmark = pytest.mark.slow


def test_every_contender_gets_the_same_intervals():
    first = list(islice(intervals(8), 20))
    assert first == list(islice(intervals(8), 20))
    assert len(set(first)) == 20


def test_a_restart_loses_the_episode_and_a_resume_only_the_call():
    lives = [3.5, 6.5, 100]
    assert ideal(lives, episodes=3, calls=4, delay=1, resumes=False) == (18, 2)
    assert ideal(lives, episodes=3, calls=4, delay=1, resumes=True) == (13, 2)


@pytest.mark.parametrize(
    ("resumes", "theory"), [(False, math.e - 1), (True, 20 * math.expm1(1 / 20))]
)
def test_a_long_schedule_costs_what_theory_says(resumes, theory):
    seconds, _ = ideal(intervals(20), episodes=20_000, calls=20, delay=1, resumes=resumes)
    assert seconds / (20_000 * 20) == pytest.approx(theory, rel=0.01)
