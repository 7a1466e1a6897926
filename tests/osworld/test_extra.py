"""With OSWorld's own package, which `make test-osworld` installs. It is too large for CI."""

import json
import re

import pytest

from benchmarks.compare.install import folder
from perdure import BadInput
from perdure.integrations.osworld import osworld
from tests.integrations.osworld.test_backend import rows, step
from tests.interop.real import PACKAGES
from tests.sandboxes.test_desktop import SAVE, TO_THE_END
from tests.support.desktop import DONE, acts, desktop_task, in_order
from tests.support.gym import drop
from tests.support.processes import lines

REAL = PACKAGES / "benchmarks/osworld/data/test_small.jsonl"


@pytest.fixture(autouse=True)
def _with_the_extra(monkeypatch, _no_outside_settings):
    monkeypatch.setenv(osworld.PYTHON, str(folder() / "osworld/bin/python"))


def test_of_gyms_39_tasks_only_those_that_need_google_drive_are_refused():
    drive = [
        row["verifier_metadata"]["task_id"]
        for row in lines(REAL)
        if '"googledrive"' in json.dumps(row)
    ]

    with pytest.raises(BadInput, match="3 tasks of 39") as refused:
        rows(REAL)

    assert re.findall(r"(\S+): its step googledrive needs", str(refused.value)) == drive
    assert len(rows(REAL, *(f"!{id}" for id in drive))) == 36


def comparing(result, gold):
    files = [
        {"type": "vm_file", "path": path, "dest": f"{n}.csv"}
        for n, path in enumerate((result, gold))
    ]
    return {"func": "compare_csv", "result": files[0], "expected": files[1]}


@pytest.mark.parametrize(
    ("typed", "path", "reward"),
    [("1,2", "/a.csv", 1), ("1,3", "/a.csv", 0), ("1,2", "/absent.csv", 0)],
)
async def test_its_own_file_metric_on_the_real_desktop(client, model, image, typed, path, reward):
    config = [
        step("execute", command="echo x,y >/a.csv; printf 'x,y\\n1,2' >/gold.csv", shell=True),
        step("open", path="/a.csv"),
    ]
    model.script = in_order(acts(f"{TO_THE_END}; pyautogui.write({typed!r}); {SAVE}"), DONE)

    recipe = {"extends": "desktop-demo", "desktop": {"image": image}}
    outcome = await client.episode(
        recipe, desktop_task(config=config, evaluator=comparing(path, "/gold.csv"))
    )

    assert getattr(outcome, "reward", outcome) == reward


async def test_a_guest_that_it_cannot_reach_is_a_failure(client, model, desktop):
    model.script, desktop.after["file"] = lambda _: DONE, [drop] * 9

    outcome = await client.episode(desktop.recipe(), desktop_task(evaluator=comparing("a", "b")))

    assert (outcome.step, outcome.kind) == ("verify", "desktop_error")
