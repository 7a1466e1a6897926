import pytest

from perdure.activities.limits import budget
from perdure.core.types import EpisodeId
from perdure.journal.episode import EpisodeState, Tally
from perdure.recipe.schema import Limits

OWN = {"seed": 10, "model": 20, "tool": 30, "verify": 40, "episode": 1000}


@pytest.mark.parametrize(
    ("step", "limits", "used", "seconds", "limit"),
    [
        ("seed", {}, 0, 10, "seed"),
        ("seed", {}, 5, 15, "seed"),
        ("open_agent", {}, 5, 10, "seed"),
        ("model", {}, 0, 20, "model"),
        ("tool", {}, 0, 30, "tool"),
        ("tool", {"agent": 25}, 5, 20, "agent"),
        ("verify", {"agent": 25}, 5, 40, "verify"),
        ("verify", {}, 990, 10, "episode"),
        ("activate", {}, 990, 10, "episode"),
        *[
            (step, {}, 2000, 180, "cleanup")
            for step in ("close_agent", "close_resources", "outcome")
        ],
    ],
)
def test_each_step_has_the_tightest_of_its_limits(step, limits, used, seconds, limit):
    episode = EpisodeState(EpisodeId("r", 0, 0), tally=Tally(seconds=used, agent_seconds=used))

    found = budget(step, Limits(**OWN | limits), episode)

    assert (found.seconds, found.limit) == (seconds, limit)
