import json
import os
import pty
import shutil
import signal
import subprocess
from contextlib import suppress

import pytest

from perdure.results.output_files import NAMES
from perdure.workers.embedded import Embedded
from tests.support.model import calls, error, follows_the_prompt, in_turn, says, stall_after
from tests.support.processes import lines, until, write_rows
from tests.support.tasks import run_command, task, tasks


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_writes_gyms_four_files_and_keeps_failures_out_of_the_mean(shell, model):
    def script(request):
        if "#refused" in request.prompt:
            return error(400, "bad row")
        return says("no") if "#lazy" in request.prompt else follows_the_prompt(request)

    model.script = script
    flat = task(4, label="typed")
    params = {"responses_create_params": flat.pop("responses_create_params")}
    typed = {
        "task_id": {"taskset": "t", "task_id": "7"},
        "task_input": {**params, "task_data": flat},
    }
    rows = [task(1) | {"uuid": "u"}, task(2, label="lazy"), task(3, label="refused"), typed]
    write_rows(shell.folder / "tasks.jsonl", rows)

    said = shell.run(*run_command(model, "--repeats", 2, "--temperature", 0), status=1)

    out = shell.folder / "out"
    assert sorted(contents(out)) == sorted([*NAMES, "run.json"])
    run = json.loads((out / "run.json").read_text())["run"]
    scored = {(r["_ng_task_index"], r["_ng_rollout_index"]): r for r in lines(out / NAMES[0])}
    assert {key: row["reward"] for key, row in scored.items()} == {
        (task, repeat): reward for task, reward in ((0, 1), (1, 0), (3, 1)) for repeat in (0, 1)
    }
    assert rows[0].items() <= scored[0, 1].items()
    assert scored[3, 0]["_ng_task_id"] == typed["task_id"]
    assert (
        scored[0, 1]["perdure"].items()
        >= {
            "episode_id": f"{run}.0.1",
            "termination": "completed",
            "turns": 3,
            "rebuilds": 0,
            "restarts": 0,
        }.items()
    )
    assert [(r["_ng_task_index"], "reward" in r) for r in lines(out / NAMES[1])] == [(2, False)] * 2
    assert [r["responses_create_params"]["temperature"] for r in lines(out / NAMES[2])] == [0] * 8
    [metrics] = json.loads((out / NAMES[3]).read_text())
    assert metrics["key_metrics"]["mean/reward"] == pytest.approx(2 / 3)
    assert metrics["perdure"]["failures"] == {"model_rejected": 2}
    assert "6 scored, 2 failed, of 8" in said and "mean reward  0.667" in said
    assert f"step failed run={run} episode={run}.2.0 step=model" in said
    assert "\x1b" not in said


@pytest.mark.slow
def test_kill_9_of_everything_then_the_same_command_repeats_no_recorded_call(alone, model):
    write_rows(alone.folder / "tasks.jsonl", tasks(12))
    command = run_command(model, "--concurrency", 4)
    stall = stall_after(2)
    model.script = lambda r: stall(r) if len(model.requests) > 24 else follows_the_prompt(r)
    first = alone.start(*command)
    until(
        lambda: len([r for r in list(model.requests) if len(r.results) > 1 and not r.answered]) == 4
    )
    assert any(process.name() == "temporal" for process in first.family())
    first.kill(family=True)
    before = len(lines(alone.folder / "out/rollouts.jsonl"))

    model.script = follows_the_prompt
    alone.run(*command)

    rows = lines(alone.folder / "out/rollouts.jsonl")
    assert before < 12
    assert sorted((row["_ng_task_index"], row["reward"]) for row in rows) == [
        (n, 1) for n in range(12)
    ]
    answered = [request.key for request in model.requests if request.answered]
    assert len(answered) == len(set(answered)) == 12 * 4
    assert Embedded(alone.folder / ".perdure").running() is None


@pytest.mark.slow
def test_ctrl_c_stops_cleanly_and_says_how_to_go_on(alone, model):
    write_rows(alone.folder / "tasks.jsonl", tasks(2))
    model.script = stall_after(1)
    running = alone.start(*run_command(model))
    until(lambda: len(model.requests) == 4)

    assert "Another perdure command is writing" in alone.run(*run_command(model), status=2)
    live = alone.status()
    assert (live["state"], [e["step"] for e in live["in_flight"]]) == ("running", ["model"] * 2)
    transcript = alone.run("show", f"{live['run']}.1.0")
    assert 'increment_counter({"count": 1})' in transcript and "next step is model" in transcript

    running.signal(signal.SIGINT)
    assert "run the same command again" in running.wait(1).output
    assert Embedded(alone.folder / ".perdure").running() is None
    assert alone.status()["state"] == "stopped"
    model.script = follows_the_prompt
    assert "2 scored" in alone.run(*run_command(model))
    assert sum(request.answered for request in model.requests) == 8


def test_a_changed_run_is_refused_by_name_with_nothing_overwritten(shell, model):
    rows = tasks(3)
    write_rows(shell.folder / "tasks.jsonl", rows)
    write_rows(shell.folder / "edited.jsonl", [*rows[:2], rows[2] | {"expected_count": 9}])
    write_rows(shell.folder / "longer.jsonl", tasks(4))
    shell.run(*run_command(model, "--repeats", 2))
    before, calls_made = contents(shell.folder / "out"), len(model.requests)

    for flags, named in [
        (("--model", "other"), 'model.name "scripted", and it is now "other"'),
        (("--temperature", 0), "model.override.temperature unset, and it is now 0.0"),
        (("--repeats", 1), "repeats 2, and it is now 1"),
        (("--limit", 2), "limit unset, and it is now 2"),
        (("--dataset", "edited.jsonl"), "edited.jsonl, line 3: expected_count is not as it was"),
        (("--dataset", "longer.jsonl"), "had 3 rows"),
    ]:
        assert named in shell.run(*run_command(model, "--repeats", 2, *flags), status=2)
    model.stop()
    assert "does not answer" in shell.run(*run_command(model, "--repeats", 50), status=2)
    assert shell.status()["episodes"] == 6
    model.start().models = ["retrained"]
    assert '"retrained"' in shell.run(*run_command(model, "--repeats", 2), status=2)

    assert (contents(shell.folder / "out"), len(model.requests)) == (before, calls_made)


def test_url_and_concurrency_may_change_and_repeats_and_limit_may_grow(shell, model):
    write_rows(shell.folder / "tasks.jsonl", tasks(3))
    shell.run(*run_command(model, "--limit", 2))
    before = (shell.folder / "out/rollouts.jsonl").read_bytes()
    model.stop()
    model.start(port=0)

    shell.run(*run_command(model, "--repeats", 2, "--concurrency", 2))

    assert (shell.folder / "out/rollouts.jsonl").read_bytes().startswith(before)
    assert len(lines(shell.folder / "out/rollouts.jsonl")) == 6
    assert len(model.requests) == 6 * 4


def test_damaged_files_are_rebuilt_from_the_journal_with_no_model(shell, model):
    write_rows(shell.folder / "tasks.jsonl", tasks(4))
    shell.run(*run_command(model))
    out = shell.folder / "out"
    before = contents(out)
    rows = before[NAMES[0]].splitlines(keepends=True)
    (out / NAMES[0]).write_bytes(rows[0] + rows[0] + b"\0\0\n" + rows[1][:50])
    for name in NAMES[1:]:
        (out / name).unlink()
    model.stop()

    shell.run(*run_command(model))

    assert contents(out) == before


@pytest.mark.slow
def test_a_project_that_has_moved_resumes(alone, model):
    before, after = alone.folder / "before", alone.folder / "after"
    before.mkdir()
    write_rows(before / "tasks.jsonl", tasks(2))
    alone.folder = before
    alone.run(*run_command(model, "--limit", 1))
    alone.folder = before.rename(after)

    assert "2 scored" in alone.run(*run_command(model))
    assert len(model.requests) == 8 and not before.exists()


@pytest.mark.slow
def test_a_copied_project_keeps_to_itself_while_the_original_is_up(alone, model):
    original, copy = alone.folder / "original", alone.folder / "copy"
    original.mkdir()
    write_rows(original / "tasks.jsonl", tasks(1))
    alone.up(at="original")
    alone.run(*run_command(model), at="original")
    shutil.copytree(original, copy)
    before = set((original / ".perdure/journal").rglob("*"))

    said = alone.run(*run_command(model, "--repeats", 2), at="copy")
    assert "2 scored" in said and "Temporal UI" in said
    assert set((original / ".perdure/journal").rglob("*")) == before
    assert Embedded(original / ".perdure").running().ui_url not in said


def test_skipping_verification_succeeds_with_null_rewards(shell, model):
    write_rows(shell.folder / "tasks.jsonl", tasks(1))

    assert "1 unverified" in shell.run(*run_command(model, "--skip-verification"))
    assert [row["reward"] for row in lines(shell.folder / "out/rollouts.jsonl")] == [None]


def test_a_terminal_gets_a_progress_bar(shell, model):
    write_rows(shell.folder / "tasks.jsonl", tasks(2))
    ours, theirs = pty.openpty()
    env = shell.env | {"TERM": "xterm", "COLUMNS": "100"}
    command = [*shell.program, *run_command(model)]
    with subprocess.Popen(command, cwd=shell.folder, env=env, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)

    assert "━" in screen.decode()
    assert b"0 scored, 0 failed, 2 running" in screen


def test_model_text_and_keys_reach_no_terminal_file_or_history(alone, model):
    key, nasty = "sk-very-secret-key", "\x1b]0;owned\x07\x9b2J[bold]x\r"
    write_rows(alone.folder / "tasks.jsonl", tasks(1))
    model.script = in_turn(calls((nasty, nasty), content=nasty), error(400, f"{nasty} {key}"))

    said = alone.run(*run_command(model, "-v"), status=1, OPENAI_API_KEY=key)
    said += alone.run("status", "out") + alone.run("show", f"{alone.status()['run']}.0.0")

    assert model.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert r"\x1b]0;owned\x07\x9b2J[bold]x" in said and "[key]" in said
    assert not set(said) & set("\x1b\x07\x9b\r") and key not in said
    stored = [path for path in alone.folder.rglob("*") if path.is_file()]
    assert any(path.name == "state.db" for path in stored)
    assert [path for path in stored if key.encode() in path.read_bytes()] == []
