import pytest

from benchmarks.compare.ledger import Call, Ledger

pytestmark = pytest.mark.slow


def test_repeats_and_cut_off_calls_are_counted_apart_and_both_cost_model_time():
    ledger = Ledger(
        [
            Call(0, 0, 10, 12, True),
            Call(1, 0, 10, 12, True),
            Call(0, 1, 12, 12.5, False),
            Call(0, 0, 20, 22, True),
            Call(0, 1, 22, 24, True),
            Call(1, 1, 24, 25, False),
        ]
    )
    assert (ledger.paid_again, ledger.cut_off) == (1, 2)
    assert ledger.model_seconds == 9.5
    assert ledger.span == 14


def test_the_steady_window_leaves_out_the_ramp_and_the_tail():
    one_slot = [(0, 2), (3, 5), (5, 7), (30, 32)]
    other_slot = [(1, 3), (4, 6), (40, 42)]
    times = [*one_slot, *other_slot]
    ledger = Ledger([Call(n, 0, began, ended, True) for n, (began, ended) in enumerate(times)])
    assert ledger.steady_window(slots=2) == (2, 7)
    assert ledger.busy_share(slots=2) == pytest.approx(0.7)


def test_a_call_that_is_cut_off_does_not_make_a_slot_busy():
    calls = [(0, 0, 1, True), (1, 1, 4, False), (1, 4, 5, True), (2, 5, 6, True)]
    ledger = Ledger([Call(episode, 0, *rest) for episode, *rest in calls])
    assert ledger.busy_share(slots=1) == 0.25


def test_an_episode_is_in_flight_between_its_calls_too():
    calls = [(0, 0, 0, 1), (1, 0, 2, 3), (0, 1, 4, 5), (2, 0, 5, 6)]
    assert Ledger([Call(*call, True) for call in calls]).most_in_flight == 2
