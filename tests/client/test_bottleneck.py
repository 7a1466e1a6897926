import pytest

from perdure.client.bottleneck import QueueLoad, limit
from perdure.client.status import InFlight

CALLING = InFlight("e", "model", 1, started=True)
TO_CALL = InFlight("e", "model", 1)
IN_TOOL = InFlight("e", "tool", 1, started=True)
BETWEEN = InFlight("e", None, 1)


@pytest.mark.parametrize(
    ("episodes", "backlogs", "latency", "part", "words"),
    [
        (
            [CALLING, CALLING, IN_TOOL],
            (0, 0),
            0.5,
            "model",
            "2 of 3 episodes at a model call, none",
        ),
        (
            [CALLING, TO_CALL, BETWEEN],
            (1, 1),
            0.5,
            "model",
            "1 of them queued. Add workers to calls",
        ),
        ([CALLING, IN_TOOL, BETWEEN], (1, 0), 0.5, "workers", "queued. Add workers to steps"),
        ([CALLING, BETWEEN, BETWEEN], (0, 0), 0.003, "workers", "none queued"),
        ([CALLING, TO_CALL, BETWEEN], (0, 0), 0.5, "temporal", "it takes 500 ms to answer"),
    ],
)
def test_the_limit_is_where_most_episodes_are(episodes, backlogs, latency, part, words):
    queues = (
        QueueLoad(name, n, 0, ["w"]) for name, n in zip(("steps", "calls"), backlogs, strict=True)
    )
    found = limit(episodes, *queues, latency)

    assert found.part == part and words in found.reason


def test_episodes_that_wait_out_a_fault_are_not_blamed_on_capacity():
    idle = QueueLoad("queue", 0, 0, ["w"])

    assert limit([InFlight("e", "model", 1, 3, "The journal is away.")], idle, idle, 0) is None
