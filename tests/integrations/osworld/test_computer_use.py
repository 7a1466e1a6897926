"""What reaches the model from the OSWorld recipes, and what is made of its replies."""

import json

import pytest

from perdure import BadInput
from perdure.cli import flags
from perdure.integrations.osworld import replies
from perdure.models.request import body_for
from perdure.recipe.resolve import Setting, resolve
from perdure.testing import play_async
from tests.support import plugins
from tests.support.desktop import DONE, desktop_task
from tests.support.model import says

RECIPES = {
    "osworld": {"max_tokens": 1500, "temperature": 1.0},
    "osworld-nano-omni": {"max_tokens": 4096, "temperature": 0.6, "top_p": 0.95},
}
FLAGS = [{}, {"temperature": 0.3}, {"top_p": 0.5}, {"max_output_tokens": 77}, {"temperature": 0}]
FLAGS += [{"temperature": 0.3, "top_p": 0.5, "max_output_tokens": 77}]
OWN = [{}, {"temperature": 0.9}, {"temperature": 0.9, "top_p": 0.8, "max_output_tokens": 99}]


@pytest.mark.parametrize("given", FLAGS, ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_the_sampling_table(name, given):
    settings = [Setting.parse("agent.prompt=builtin"), *flags.settings(given)]
    recipe = resolve(name, settings).check()
    template = {"metadata": {"extra_body": '{"chat_template_kwargs": {"other": 1}}'}}

    for own in OWN:
        body = body_for(recipe.model, own | (template if own else {}) | {"input": []}, None)
        wanted = RECIPES[name] | {
            key.replace("output_", ""): value for key, value in (own | given).items()
        }
        kwargs = ({} if name == "osworld" else {"truncate_history_thinking": True}) | (
            {"other": 1} if own else {}
        )
        wanted |= {"chat_template_kwargs": kwargs} if kwargs else {}
        assert body == wanted | {"messages": []}


async def test_a_rows_sampling_reaches_the_model(model, desktop):
    model.script = lambda _: DONE
    task = {"osworld_task": desktop_task()}
    row = {"responses_create_params": {"top_p": 0.8}, "verifier_metadata": task}

    outcome = await play_async(desktop.recipe("osworld-nano-omni"), row, model.url)

    [request] = model.requests
    assert (outcome.reward, request.body["top_p"], request.body["temperature"]) == (1, 0.8, 0.6)


@pytest.mark.parametrize("name", RECIPES)
async def test_a_filtered_reply_earns_no_second_sample(play, model, desktop, name):
    model.script = lambda _: says("", "content_filter")
    row = {"verifier_metadata": {"osworld_task": desktop_task()}}
    outcome = await play(desktop.recipe(name), row)

    assert (outcome.termination, len(model.requests)) == ("content_filter", 1)


def test_config_names_the_source_of_each_value(alone):
    said = " ".join(alone.run("config", "osworld-nano-omni", "--top-p", 0.5).split())

    for line in (
        "temperature: 0.6 # osworld-nano-omni.yaml",
        "top_p: 0.5 # --top-p",
        "prompt: upstream # osworld.yaml",
        "max_turns: 100 #",
    ):
        assert line in said


SECTIONS = {
    "## Action: Click.\n## Code: pyautogui.click(0.5, 0.25)": "pyautogui.click(960, 270)",
    "## code\n```py\nx\n```\n```python\npyautogui.dragTo(x=1, y=0, duration=1)\n```": "pyautogui.dragTo(x=1920, y=0, duration=1)",
    "## Code:\n```\npyautogui.moveTo(0.5, y=20.4)\n```\n## Note\n```x```": "pyautogui.moveTo(0, y=20)",
    "## Code:\npyautogui.scroll(1, 1)": "pyautogui.scroll(1, 1)",
    "## Action:\\nType.\\n## Code:\\n```python\\n# it's\\npyautogui.write('a\\nb')\\n```": "# it's\npyautogui.write('a\\nb')",
    '## Code:\n```json\n{"name": "computer.terminate", "parameters": {"status": "failure"}}\n```': "FAIL",
    "## Code:\n```code\ncomputer.terminate(status='success')\n```": "DONE",
    "## Code:\ncomputer.wait()": "WAIT",
    "## Code:\ncomputer.terminate()": None,
    "## Code:\n```python\npyautogui.click(\n```": None,
    "## Code:\n```python\npyautogui.click()": None,
    "## Code:\nreturn 1": None,
    "## Code:\n": None,
    "Code:\n```python\npyautogui.click()\n```": None,
}
FENCED = {
    " DONE\n": ["DONE"],
    "I am DONE": [],
    "```WAIT```": ["WAIT"],
    "<think>```no```</think>```python\na; b\n```": ["a; b"],
    "```python\na\nb\nDONE\n```": ["a\nb", "DONE"],
    "```python\na\n``` and ```FAIL```": ["a", "FAIL"],
    "```python\na": [],
}


def test_replies_are_read():
    assert {text: replies.sections(text, (1920, 1080)) for text in SECTIONS} == SECTIONS
    assert {text: replies.fenced(text) for text in FENCED} == FENCED
    assert replies.sections("## Code:\n" + "(" * 10**5, (1, 1)) is None


def test_a_prompt_file_and_a_missing_upstream(tmp_path):
    def load(prompt):
        return plugins.agent(type="computer-use", prompt=prompt)

    (file := tmp_path / "p.yaml").write_text(json.dumps({"sections": {"system": "Mine."}}))
    assert load(file).prompt == load("builtin").prompt | {"system": "Mine."}
    file.write_text("sections:\n  sistem: x")
    with pytest.raises(BadInput, match="line 2: unknown key 'sistem'"):
        load(file)
    with pytest.raises(BadInput, match="nemo-gym==0.7.0.*agent.prompt=builtin"):
        load("upstream")
