"""The short plans. `make soak` runs a long one."""

import pytest

from tests.crash import faults
from tests.crash.world import World
from tests.support.processes import lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
SEED = 7
CARRIED = [fault for fault in faults.EVERY_STEP if fault.kind in ("model", "tool")]
CARRIED += [faults.Fault("kill worker", kind, "began") for kind in ("model", "tool")]
PLANS = {
    "a worker, around every record": (True, False, faults.EVERY_STEP),
    "each other victim": (True, False, faults.kills(SEED, faults.KILLS[1:]) + faults.OTHERS),
    "frozen workers": (True, False, faults.FREEZES),
    "carried steps": (True, True, CARRIED + faults.OTHERS),
    "frozen workers that carry": (True, True, faults.FREEZES),
    "self-contained": (False, True, faults.kills(SEED, faults.KILLS[1:] * 2) + faults.OTHERS),
}


@pytest.mark.parametrize(("shared", "carrying", "plan"), PLANS.values(), ids=PLANS)
def test_the_promise_holds(tmp_path, shared, carrying, plan):
    with World(tmp_path, shared=shared, carrying=carrying) as world:
        report = world.run(faults.shuffled(SEED, plan), spacing=6, seed=SEED)

    assert report.problems == {}
    assert report.retried > 0


def test_the_promise_holds_on_s3_with_no_shared_folder(tmp_path):
    plan = [*faults.EVERY_STEP, *faults.kills(SEED, faults.KILLS[1:]), *faults.FREEZES]
    plan += [fault for fault in faults.OTHERS if fault.action != "fill disk"]
    plan += [faults.Fault("kill store", "model", "writing")]
    with World(tmp_path, shared=True, s3=True) as world:
        report = world.run(faults.shuffled(SEED, plan), spacing=3, seed=SEED)

    assert [
        *tmp_path.glob("**/journal"),
        *tmp_path.glob("episodes/*"),
        *tmp_path.glob("model/*"),
    ] == []
    assert report.problems == {}
    assert report.retried > 0


@pytest.mark.parametrize(
    ("episodes", "turns", "kill_at", "shared"),
    [(20, 40, [30], False), (1, 170, range(164, 168), True)],
    ids=["at turn 30 of 40", "around a continue-as-new"],
)
def test_long_episodes_go_on_from_their_last_step(tmp_path, episodes, turns, kill_at, shared):
    with World(tmp_path, shared=shared) as world:
        world.write_tasks(episodes, SEED, calls=[turns - 1])
        for turn in kill_at:
            world.kill_all_at(what="recorded", step=f"tool {turn}")
        world.start_the_dead()
        report = world.finish()

    assert report.problems == {}
    assert report.paid_again <= report.exposed == min(episodes, 16) * len(kill_at)


def test_kills_while_a_failure_is_closed_and_while_it_is_retried(tmp_path):
    with World(tmp_path, shared=False) as world:
        world.write_tasks(4, SEED)
        (broken := tmp_path / "the verifier is broken").touch()
        for kind in ("close_resources", "outcome"):
            world.kill_all_at(what="writing", kind=kind)
        world.start_the_dead()
        world.processes.pop("command").wait(1)
        failed = lines(tmp_path / "out/rollouts_failures.jsonl")
        assert sorted((row["number"], row["perdure"]["termination"]) for row in failed) == [
            (n, "verifier_error") for n in range(4)
        ]
        broken.unlink()
        world.commands["command"], sampled = ("retry", "out"), len(world.model.requests)
        for kind in ("seed", "verify"):
            world.kill_all_at(what="writing", kind=kind)
        world.start_the_dead()
        world.finish()

    rows = lines(tmp_path / "out/rollouts.jsonl")
    assert sorted(
        (r["number"], r["reward"] == r["worth"], r["perdure"]["rebuilds"]) for r in rows
    ) == [(n, True, 1) for n in range(4)]
    assert len(world.model.requests) == sampled
    life = {e["task"]: e["what"] for e in world.ledger.events if e["what"] in ("opened", "closed")}
    assert life == dict.fromkeys(range(4), "closed")
