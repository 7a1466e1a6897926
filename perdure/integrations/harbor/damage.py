"""Checking whether the agent has broken something in its sandbox that the tests need."""

import shlex

from perdure.integrations.harbor.trial import Trial
from perdure.sandboxes import commands
from perdure.sandboxes.commands import Wrecked
from perdure.sandboxes.sandbox import HOME, Sandbox

# Each program must give its answer, since an emptied file runs without complaint.
_CHECK = f"""
    fail() {{ echo "$1" >&2; exit 1; }}
    is() {{ [ "$1" = "$2" ] || fail "$3 does not work"; }}
    for folder in /tests /logs {HOME} {HOME}/commands; do
        [ -d $folder ] || [ ! -e $folder -a ! -L $folder ] || fail "$folder is no folder"
    done
    for file in /tests/test.sh {HOME}/fence; do [ ! -d $file ] || fail "$file is a folder"; done
    is "$(bash -c 'echo ok')" ok bash
    for program in cat tee head tail; do is "$(echo ok | $program)" ok $program; done
    is $(($(echo ok | wc -c))) 3 wc
    mkdir -p {HOME}/check/$$; cd {HOME}/check/$$; rm -f pipe; mkfifo pipe; chmod 600 pipe
    is "$(tar -cf - pipe | tar -tf -)" pipe tar
    rm pipe; echo sound
"""


async def check(sandbox: Sandbox, workdir: str | None) -> str:
    """Say what is broken in the sandbox, or give an empty string."""
    try:
        await commands.check(sandbox, f"cd {shlex.quote(workdir or '.')}\n{_CHECK}", b"sound")
    except Wrecked as why:
        return str(why) or "its shell does not work"
    return ""


async def by_the_agent(trial: Trial) -> str:
    """Say what the agent broke. Store the answer, as the tests may change the sandbox later."""
    state, files = trial.session.state, trial.session.files
    name = trial.secret(f"damage of {trial.sandbox.id}")
    if (saved := await files.recall(name)) is None:
        found = "it could no longer run commands" if state.get("wrecked") else ""
        # If the image failed the check at the seed, a failure now is not the agent's doing.
        if state.get("sound") and not found:
            found = await check(trial.sandbox, trial.config.environment.workdir)
        saved = await files.remember(name, trial.hidden(found).encode())
    return saved.decode()
