import math
import statistics
import sys
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.coverage import coverage
from perdure.results.estimates import describe, estimate, pass_at_k


def test_equal_rewards_of_no_known_range_get_no_interval():
    assert estimate([[5], [5]]) == (5, 0, None)


def runs(rewards):
    return st.lists(st.lists(rewards, min_size=1, max_size=6), min_size=1, max_size=5)


@pytest.mark.parametrize(
    "setting",
    [
        ("binary", 10, 16, 0.5, 0.6),
        ("binary", 30, 4, 0.3, 0.6),
        ("binary", 100, 1, 0.9, 0.2),
        ("graded", 10, 4, 0.7, 0.2),
        ("graded", 50, 2, 0.1, 0.6),
    ],
)
def test_the_interval_covers_the_true_mean_95_times_in_100(setting):
    assert 93 <= coverage(*setting) <= 97


def test_repeats_that_agree_make_a_mean_no_surer():
    assert estimate([[1] * 8, [0] * 8] * 5) == estimate([[1], [0]] * 5)
    assert estimate([[1], [0]] * 5).error == pytest.approx(statistics.stdev([1, 0] * 5) / 10**0.5)


def test_rewards_from_0_to_1_get_wilsons_interval():
    assert estimate([[1]] * 10).interval == pytest.approx((0.7225, 1), abs=1e-4)
    assert estimate([[1], [0]] * 500).interval == pytest.approx((0.469, 0.531), abs=1e-3)


@pytest.mark.parametrize(("tasks", "t"), [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042)])
def test_other_rewards_get_students_interval(tasks, t):
    mean, error, interval = estimate([[n + 2] for n in range(tasks)])

    assert [(bound - mean) / error for bound in interval] == pytest.approx([-t, t], abs=2e-3)


def test_one_value_has_no_spread():
    assert estimate([[1]]) == (1, None, None) and estimate([]) == (None, None, None)
    assert describe([3]) == {"mean": 3, "max": 3, "min": 3, "median": 3}


@given(runs(st.sampled_from([0, 1, 0.1, 0.75, -2])))
def test_pass_at_k_is_the_mean_best_of_every_draw_and_never_falls(tasks):
    passes = pass_at_k(tasks)

    for k, share in passes.items():
        each = (statistics.fmean(map(max, combinations(t, min(k, len(t))))) for t in tasks)
        assert share == pytest.approx(statistics.fmean(each))
    assert list(passes.values()) == sorted(passes.values())
    assert passes == pass_at_k([task[::-1] for task in reversed(tasks)])


@given(runs(st.floats(allow_nan=False, allow_infinity=False) | st.just(sys.float_info.max)))
def test_no_finite_rewards_overflow(tasks):
    rewards = [reward for task in tasks for reward in task]
    mean, error, interval = estimate(tasks)

    figures = [mean, error or 0, *(interval or ()), *describe(rewards).values()]
    assert all(map(math.isfinite, [*figures, *pass_at_k(tasks).values()]))
    assert min(rewards) <= mean <= max(rewards)
    assert not interval or interval[0] <= mean <= interval[1]
