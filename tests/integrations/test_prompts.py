import shutil
from importlib import metadata

import pytest

from perdure.core.errors import BadInput
from perdure.recipe.resolve import resolve
from tests.support import plugins


def load(prompt):
    return plugins.agent(type="mini-swe", prompt=prompt)


@pytest.mark.parametrize(
    ("name", "turns", "episode"),
    [("terminal-bench-4", 500, 54000), ("terminal-bench-science", None, 46800)],
)
def test_the_benchmark_recipes(name, turns, episode):
    recipe = resolve(name).check()

    agent, limits = recipe.agent, recipe.limits
    assert (agent.type, agent.prompt, agent.max_turns) == ("mini-swe", "upstream", turns)
    assert (limits.command, limits.agent, limits.episode, limits.verify) == (
        30,
        28800,
        episode,
        18000,
    )
    assert recipe.sandboxes.cpu.provider == "containers"
    assert load(agent.prompt).prompt["step_limit"] == 0


def test_without_upstream_both_cures_are_given(monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", absent)

    with pytest.raises(BadInput, match="pip install.*--set agent.prompt=builtin"):
        load("upstream")


def test_a_file_keeps_the_builtin_templates_that_it_leaves_out(tmp_path):
    (tmp_path / "mine.yaml").write_text("agent: {system_template: Hello., step_limit: 3}")

    mine = load(tmp_path / "mine.yaml")

    assert mine.load_prompt()[0] == "mine.yaml"
    assert mine.prompt == load("builtin").prompt | {"system_template": "Hello.", "step_limit": 3}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("Just words.", "is not a prompt"),
        ("agent: {instance_template: '{{ tsak }}'}", "'tsak' is undefined"),
        ("agent: {instance_template: '{% if %}'}", "does not render"),
        ("agent: {instance_template: '{{ task.__class__.__mro__ }}'}", "unsafe"),
        ("agent: {step_limit: many}", "step_limit"),
        (
            "environment:\n  timeout: 60",
            "line 2: remove environment.timeout, and use limits.command",
        ),
    ],
)
def test_a_broken_prompt_is_refused(tmp_path, text, said):
    (tmp_path / "mine.yaml").write_text(text)

    with pytest.raises(BadInput, match=f"mine.yaml.*{said}"):
        load(tmp_path / "mine.yaml")


def test_an_upstream_whose_wording_has_moved_is_refused(monkeypatch, tmp_path):
    package = metadata.distribution("mini-swe-agent")
    copy = shutil.copytree(package.locate_file("minisweagent"), tmp_path / "minisweagent")
    code = copy / "models/utils/actions_toolcall.py"
    code.write_text(code.read_text().replace("Unknown tool", "No such tool"))
    monkeypatch.setattr(type(package), "locate_file", lambda *_: copy)

    with pytest.raises(BadInput, match="is not the known one. Install version 2.4.6"):
        load("upstream")
