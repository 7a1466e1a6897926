"""With Gym's prompt, a ten-step episode has the same messages and actions as Gym's own agents."""

import base64
import json
from pathlib import Path

import pytest

from deploy.podman import run
from tests.integrations.osworld.test_computer_use import FENCED, SECTIONS
from tests.interop.real import PACKAGES, PYTHON
from tests.support.desktop import DONE, acts, desktop_task, in_order, png
from tests.support.model import says

_GOOD = [
    says(text, reasoning_content="Some {braces}.")
    for text, code in SECTIONS.items()
    if code not in (None, "DONE", "FAIL")
]
_BAD = [says(text) for text, code in SECTIONS.items() if code is None]
_CLICKS = [
    acts(f"pyautogui.click(0.{n}, 0.5)", f"Click {n}.", f"Thought\n{n}" * (n % 2)) for n in range(3)
]
REPLIES = {
    "sections": [*_BAD[:3], *_GOOD, *_BAD[3:], acts("x", finish="length"), *_CLICKS, DONE],
    "fenced": [
        *[says(f"```python\npyautogui.click({n}, 5)\n```") for n in range(8)],
        says("```WAIT```"),
        says("DONE"),
    ],
}


def by_gym(real, form, **episode):
    script = Path(__file__).with_name("gyms_desktop_agent.py")
    return json.loads(
        run(PYTHON, script, form, input=json.dumps(episode), env=real.env, cwd=real.folder)
    )


@pytest.mark.parametrize(
    ("recipe", "form"), [("osworld-nano-omni", "sections"), ("osworld", "fenced")]
)
async def test_the_same_messages_and_actions(real, client, model, desktop, recipe, form):
    def screen(step):
        return png(bytes([step]), 4, 4)

    model.script, desktop.screen = (
        in_order(*REPLIES[form]),
        lambda: screen(max(len(desktop.shots) - 1, 0)),
    )
    outcome = await client.episode(desktop.recipe(recipe, prompt=str(PACKAGES)), desktop_task())

    replies = [reply["choices"][0]["message"] | reply["choices"][0] for reply in REPLIES[form]]
    screens = [base64.b64encode(screen(step)).decode() for step in range(10)]
    theirs = by_gym(
        real, form, instruction=desktop_task()["instruction"], replies=replies, screens=screens
    )
    assert outcome.row["perdure"]["steps"] == 10
    assert [request.history for request in model.requests] == theirs["sent"]
    assert [json.loads(call.arguments)["action"] for call in outcome.response.tool_calls] == theirs[
        "done"
    ]


def test_gym_reads_fenced_replies_alike(real):
    theirs = by_gym(
        real, "fenced", instruction="", replies=[{"content": text} for text in FENCED], screens=[]
    )

    assert theirs["done"] == [action for actions in FENCED.values() for action in actions]
