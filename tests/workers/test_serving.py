import logging

from temporalio.worker import _workflow

import perdure.workers.serving  # noqa: F401


def test_a_freeze_that_the_sdk_takes_for_a_deadlock_is_one_line(caplog):
    _workflow.logger.error("Failed on %s", "it", exc_info=_workflow._DeadlockError("[TMPRL1101] x"))
    _workflow.logger.error("A real fault", exc_info=KeyError())

    assert [(r.levelno, bool(r.exc_info)) for r in caplog.records] == [
        (logging.ERROR, False),
        (logging.ERROR, True),
    ]
    assert caplog.messages[0].startswith("Failed on it: it, or this whole process, stood still")
