"""Forking, grading again and exporting, with real containers and Harbor's own validator."""

import base64
import json
from itertools import count

from deploy.podman import run
from tests.client.branching.test_fork import check_eight_forks
from tests.sandboxes import peers
from tests.sandboxes.test_tasks import leftovers
from tests.support.desktop import DONE, acts, desktop_task, in_order, png
from tests.support.folders import passes_if, write_task
from tests.support.model import calls, in_turn, says, types
from tests.support.processes import lines, write_rows
from tests.support.tasks import run_command, task


def exported(shell, folder):
    shell.run("export", folder, "--format", "atif")
    paths = sorted((shell.folder / folder / "atif").glob("*.json"))
    run(
        peers.BIN / "python",
        "-m",
        "harbor.utils.trajectory_validator",
        paths[0],
        env=peers.offline(shell.folder),
    )
    return json.loads(paths[0].read_text())


def test_a_container_task_is_forked_and_graded_again(shell, model, podman):
    def with_tests(last):
        write_task(
            shell.folder / "t", files={"tests/test.sh": passes_if(f"seq {last} | cmp -s - /lines")}
        )

    script, arrivals = types(*(f"echo {n} >>/lines; wc -l /lines" for n in range(1, 20))), count()
    with_tests(19)
    model.script = script
    shell.run(*run_command(model, recipe="harbor", dataset="t"))
    [parent] = lines(shell.folder / "out/rollouts.jsonl")
    model.requests = []
    model.script = lambda r: (
        calls(("bash", {"command": ":"}))
        if len(r.results) == 15 and next(arrivals) % 2
        else script(r)
    )

    shell.run("fork", parent["perdure"]["episode_id"], "--turn", 15, "--repeats", 8, "-o", "forks")
    check_eight_forks(model, lines(shell.folder / "forks/rollouts.jsonl"), parent)
    with_tests(20)
    said = shell.run("rescore", "out", "-o", "new")

    assert "1 to 0" in said and "differently" not in said and not leftovers(podman)
    steps = exported(shell, "forks")["steps"]
    assert [step.get("is_copied_context", False) for step in steps] == [True] * 17 + [False] * 5


def test_atif_with_images_tokens_and_broken_arguments(shell, model):
    picture = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{base64.b64encode(png(b'', 2, 2)).decode()}",
    }
    row = task(1, instructions="Be right.")
    row["responses_create_params"]["input"].append({"role": "user", "content": [picture]})
    write_rows(shell.folder / "tasks.jsonl", [row])
    ids = {"prompt_token_ids": [1, 2], "generation_token_ids": [3], "generation_log_probs": [-0.5]}
    model.script = in_turn(
        calls(("increment_counter", {"count": 1}), ("x", "{"), reasoning="Hm.", **ids),
        says("Done."),
    )
    shell.run(*run_command(model))

    trajectory = exported(shell, "out")

    assert [step["source"] for step in trajectory["steps"]] == [
        "system",
        "user",
        "user",
        "agent",
        "agent",
    ]
    first, last = trajectory["steps"][3:]
    assert [call["arguments"] for call in first["tool_calls"]] == [{"count": 1}, {}] and len(
        first["observation"]["results"]
    ) == 2
    assert (first["reasoning_content"], first["metrics"]["prompt_token_ids"], last["message"]) == (
        "Hm.",
        [1, 2],
        "Done.",
    )
    assert (
        trajectory["extra"]["reward"],
        trajectory["final_metrics"]["total_completion_tokens"],
    ) == (1, 6)


def test_atif_of_a_desktop(shell, model, desktop):
    (shell.folder / "r.yaml").write_text(json.dumps(desktop.recipe()))
    write_rows(shell.folder / "tasks.jsonl", [desktop_task()])
    model.script = in_order(says("?"), acts("pyautogui.click()"), DONE)
    shell.run(*run_command(model, recipe="r.yaml"))

    steps = exported(shell, "out")["steps"]

    assert [step["source"] for step in steps] == ["user", "user", "agent", "agent", "agent"]
    assert (
        shell.folder
        / "out/atif"
        / steps[3]["observation"]["results"][0]["content"][0]["source"]["path"]
    ).exists()
