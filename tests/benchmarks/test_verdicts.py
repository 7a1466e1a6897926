import pytest

from benchmarks.compare.experiments import cost, long, scaling

pytestmark = pytest.mark.slow


def verdicts(experiment, rows):
    return [(judged["value"], judged["met"]) for judged in (b.judge(rows) for b in experiment.bars)]


def test_a_bar_is_met_missed_or_left_open_when_its_contender_did_not_run():
    rows = {
        "inspect": {"cpu_ms_per_episode": 100},
        "perdure": {"cpu_ms_per_episode": 150, "peak_rss_gb": 0.7},
    }
    assert verdicts(cost(False), rows) == [(1.5, True), (0.7, False)]
    assert verdicts(long(False), rows) == [(None, None)]


def test_linear_is_the_rate_of_one_worker_times_their_number():
    rows = {f"workers-{n}": {"calls_per_second": rate} for n, rate in [(1, 5), (2, 9.5), (4, 16)]}
    assert verdicts(scaling(False), rows) == [(95, True), (80, False)]
