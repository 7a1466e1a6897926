import json
import math

import pytest

from perdure.core.types import EpisodeId, Failure, Verdict
from perdure.journal.episode import AgentState, EpisodeState
from perdure.journal.plan import Plan, Row
from perdure.journal.run import RunState
from perdure.recipe.schema import Recipe
from perdure.results.output_files import FAILURES, METRICS, ROLLOUTS, OutputFiles
from perdure.results.rollout import outcome_of, result_of
from perdure.workers import queues
from tests.support.model import says
from tests.support.plugins import TRAITS
from tests.support.processes import write_rows
from tests.support.tasks import run_command, task

PLAN = Plan(
    run="r",
    recipe=Recipe(environment={"type": "counter"}),
    traits=TRAITS,
    pages=(),
    tasks=3,
    queues=queues.shared(),
)
FAILURE = Failure(step="model", kind="boom", cause="")


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def rows_in(path):
    return list(map(strictly, path.read_text().splitlines()))


async def written(folder, fields, *ends, broken=()):
    """The files of a run with an episode for each verdict or failure."""
    state, row = RunState(PLAN), Row(fields=fields, index=0, copy_number=0)
    episodes = [
        EpisodeState(
            EpisodeId("r", n, 0),
            agent=AgentState(termination="completed"),
            **{"failure" if end is FAILURE else "verdict": end},
        )
        for n, end in enumerate(ends)
    ]
    state.arrivals = [result_of(row, episode, 0) for episode in episodes]
    state.results = {result.slot: result for result in state.arrivals}

    async def outcome(plan, result):
        if result.slot[0] in broken:
            raise KeyError("odd")
        return outcome_of(plan, row, episodes[result.slot[0]])

    files = OutputFiles(folder, state, outcome, None)
    files.open()
    await files.close()
    return files


async def test_the_files_are_strict_json_whatever_a_row_or_verdict_holds(tmp_path):
    info = {"a": math.nan, "b": [-math.inf], "long": 10**400, "longer": 10**5000}
    huge = Verdict(1.7e308, info=info | {"input_tokens": 1.7e308})

    await written(tmp_path, {"year": math.nan}, huge, huge, FAILURE)

    row = rows_in(tmp_path / ROLLOUTS)[1]
    assert [row[key] for key in ("year", *info)] == [
        None,
        None,
        [None],
        str(10**400),
        "1" + "0" * 5000,
    ]
    assert rows_in(tmp_path / FAILURES)[0]["year"] is None
    assert strictly((tmp_path / METRICS).read_text())[0]["key_metrics"]["mean/reward"] == 1.7e308


async def test_a_row_with_a_bare_nan_is_written_again(tmp_path):
    await written(tmp_path, {"year": math.nan}, Verdict(1))
    path = tmp_path / ROLLOUTS
    path.write_text(path.read_text().replace('"year": null', '"year": NaN'))

    await written(tmp_path, {"year": math.nan}, Verdict(1))

    assert [row["year"] for row in rows_in(path)] == [None]


async def test_a_fault_in_one_row_costs_no_other(tmp_path):
    files = await written(tmp_path, {}, Verdict(0), Verdict(0.5), Verdict(1), broken=[1])

    assert [row["reward"] for row in rows_in(tmp_path / ROLLOUTS)] == [0, 1]
    assert files.unreadable == {(1, 0): "r.1.0: KeyError('odd')"}


async def test_a_datasets_own_columns_are_kept_when_the_outcome_takes_their_names(tmp_path):
    own = {"response": "the reference", "reward": 7, "perdure": "x"}

    await written(tmp_path, own | {"answer": 4}, Verdict(1, info={"answer": 5}), FAILURE)

    [scored], [failed] = rows_in(tmp_path / ROLLOUTS), rows_in(tmp_path / FAILURES)
    assert (scored["reward"], scored["answer"], failed["answer"]) == (1, 5, 4)
    assert scored["perdure"]["task_fields"] == own | {"answer": 4}
    assert failed["perdure"]["task_fields"] == own and not {"response", "reward"} & failed.keys()


ECHO = """
import perdure

class Echo(perdure.Environment):
    def verify(self, task, response):
        return perdure.Verdict(1e308, info={"answer": int(response.text), "odds": float("inf")})
"""


def test_every_command_copes_with_numbers_that_overflow(shell, model):
    model.script = lambda _: says("1" + "0" * 400)
    (shell.folder / "echo.py").write_text(ECHO)
    write_rows(shell.folder / "tasks.jsonl", [task(n) | {"year": math.nan} for n in range(2)])

    said = shell.run(*run_command(model, "--set", "environment.type=echo.py:Echo"))
    shell.run("export", "out", "--format", "atif")
    shell.run("report", "out")

    out = shell.folder / "out"
    assert "mean reward  1.000e+308" in said and "1.000e+308" in (out / "report.html").read_text()
    assert strictly(shell.run("status", "out", "--json"))["mean_reward"] == 1e308
    assert [row["answer"] for row in rows_in(out / ROLLOUTS)] == [str(10**400)] * 2
    assert sum(len(rows_in(path)) for path in out.glob("*.jsonl")) == 4
    assert len([strictly(path.read_text()) for path in out.rglob("*.json")]) == 4
