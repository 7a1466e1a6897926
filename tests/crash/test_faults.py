"""The short plans. `make soak` runs a long one."""

import pytest

from tests.crash import faults
from tests.crash.world import World

pytestmark = pytest.mark.timeout(900)
SEED = 7
PLANS = {
    "a worker, around every record": (True, faults.EVERY_STEP),
    "each other victim": (True, faults.kills(SEED, faults.KILLS[1:]) + faults.OTHERS),
    "r5 frozen workers": (True, faults.FREEZES),
    "self-contained": (False, faults.kills(SEED, faults.KILLS[1:] * 2) + faults.OTHERS),
}


@pytest.mark.parametrize(("shared", "plan"), PLANS.values(), ids=PLANS)
def test_the_promise_holds(tmp_path, shared, plan):
    with World(tmp_path, shared=shared) as world:
        report = world.run(faults.shuffled(SEED, plan), spacing=6, seed=SEED)

    assert report.problems == {}
    assert report.faults >= len(plan)


def test_r1_long_episodes_go_on_from_turn_30(tmp_path):
    with World(tmp_path, shared=False) as world:
        world.write_tasks(20, SEED, calls=[39])
        world.ledger.admit(20)
        world.ledger.arm(what="began", step="model 30")
        world.start_the_dead()
        trip = world.wait_for(world.ledger.tripped, "turn 30")
        world.ledger.note({"what": "fault"})
        world.kill("command", family=True)
        trip.release()
        world.ledger.note({"what": "healed"})
        world.start_the_dead()
        report = world.finish()

    assert report.problems == {}
    assert report.paid_again <= report.exposed == 16
