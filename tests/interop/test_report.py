"""The report of a run that was killed, as a real browser builds it."""

import html
import re

from tests.support.browser import chromium
from tests.support.gate import Gate
from tests.support.model import error, follows_the_prompt, says
from tests.support.processes import until, write_rows
from tests.support.tasks import run_command, tasks

MARKUP = "</dd></details><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\"><h1>"


def test_the_report(shell, model):
    gate = Gate()

    async def script(request):
        if "#2" in request.prompt:
            return error(400, MARKUP)
        if len(request.results) == 1:
            await gate.wait()
        return (
            says(MARKUP)
            if "#1" in request.prompt and request.results
            else follows_the_prompt(request)
        )

    model.script = script
    write_rows(shell.folder / "tasks.jsonl", tasks(3))
    run = shell.start(*(command := run_command(model, "--repeats", 2)))
    until(lambda: gate.held == 4 and shell.status()["failed"] == 2)
    run.kill()
    gate.open()
    shell.run(*command, status=1)

    shell.run("report", "out")

    page = chromium((shell.folder / "out/report.html").as_uri(), "--dump-dom")
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())
    assert re.search("<title>Run", page) and page.count("<details>") == 6
    assert (
        not re.search("<script|<img|<link", page)
        and page.count("<h1>") == 1
        and text.count(MARKUP) >= 4
    )
    for said in (
        "Mean reward 0.500 95% interval",
        "4 of 6 2 failed",
        "With failed episodes 0.333 95% interval",
        "pass@2 0.333",
        "completed 4",
        "model_rejected at model 2",
        "Episodes interrupted 4 Steps kept 8 Steps repeated 4 Tokens saved 52",
    ):
        assert said in text
