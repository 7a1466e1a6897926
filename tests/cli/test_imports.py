import re

from tests.support.processes import write_rows
from tests.support.tasks import tasks


def imported(shell, *arguments):
    output = shell.run(*arguments, PYTHONPROFILEIMPORTTIME="1")
    return set(re.findall(r"^import time:.*\| +(\S+)$", output, re.MULTILINE))


def test_a_counter_run_loads_no_integration_and_its_status_no_temporal(shell, model):
    dataset = write_rows(shell.folder / "tasks.jsonl", tasks(1))

    run = imported(
        shell, "run", "counter", "--dataset", dataset, "--model-url", model.url, "-o", "out"
    )
    status = imported(shell, "status", "out")

    assert {"perdure.workers.model", "temporalio"} <= run and "perdure.journal.run" in status
    assert [name for name in run | status if name.startswith("perdure.integrations")] == []
    assert "temporalio" not in status
