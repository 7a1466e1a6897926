"""Running a task's tests, in the agent's sandbox or in one of their own."""

import asyncio
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import starmap
from pathlib import PurePosixPath
from tarfile import TarInfo

from perdure.core import keys
from perdure.core.errors import Fault, FaultKind, Permanent, Transient
from perdure.core.text import ending_of
from perdure.environments.backend import Logged
from perdure.integrations.harbor import artifacts, damage, rewards
from perdure.integrations.harbor.config import Artifact
from perdure.integrations.harbor.strict import fill_env
from perdure.integrations.harbor.trial import Trial
from perdure.sandboxes import archives, commands
from perdure.sandboxes.commands import Command, Wrecked
from perdure.sandboxes.sandbox import MIB, Sandbox, SandboxGone
from perdure.sandboxes.spec import SandboxSpec

MAX_LOG = 32 * MIB
_OUTPUT = "verifier/test-stdout.txt"
_NO_VERDICT = ("no_reward", "verifier_timeout")
_NO_START = (FaultKind.SANDBOX_ERROR, FaultKind.VERIFIER_ERROR)
_FRESH_LOGS = f"rm -rf {rewards.FOLDER}; mkdir -p {rewards.FOLDER}; chmod 777 {rewards.FOLDER}"


async def verify(trial: Trial) -> Logged:
    """Score by the task's tests. If damage that the agent did stops them, the reward is 0."""
    if trial.session.state.get("stopped"):
        return Logged(0.0, info={"wreckage": "a command stopped the sandbox"})
    spec, wreckage = trial.wanted.verifier, await damage.by_the_agent(trial)
    try:
        if spec:
            return await _separately(trial, spec, wrecked=bool(wreckage))
        await _stop_the_agent(trial)
        return await _test(trial, trial.sandbox, trial.config.environment.workdir)
    except Fault as fault:
        # The agent is not to blame if a separate verifier's sandbox does not work.
        if not wreckage or fault.kind not in (_NO_VERDICT if spec else _NO_VERDICT + _NO_START):
            raise
        said = trial.logs([archives.entry(_OUTPUT, str(fault).encode())])
        return Logged(0.0, info={"wreckage": wreckage}, logs=fault.logs or said)


async def _stop_the_agent(trial: Trial) -> None:
    await commands.fence(trial.sandbox)
    if trial.recipe.agent.stop_services:
        await commands.stop_services(trial.sandbox, trial.config.agent.user)
    await artifacts.run_hooks(trial.sandbox, trial.config, trial.secret("collect"))


async def _separately(trial: Trial, spec: SandboxSpec, *, wrecked: bool) -> Logged:
    """Test in a new sandbox. Artifacts go by the journal, so only one sandbox runs at a time."""
    files, name = trial.session.files, trial.secret(f"artifacts of {trial.sandbox.id}")
    # The journal gets a placeholder for each key that the sandbox was given.
    placeholders = {
        value.encode(): f"[{trial.secret(variable)}]".encode()
        for variable, value in trial.variables.items()
        if keys.is_key(value, surely=keys.marks_a_secret(variable))
    }
    if (saved := await files.recall(name)) is None:
        members = await _collect(trial, wrecked=wrecked)
        saved = await files.remember(name, await asyncio.to_thread(_swapped, members, placeholders))
    if originals := {text: key for key, text in placeholders.items()}:
        saved = await asyncio.to_thread(_swapped, archives.members(saved), originals)
    with suppress(Transient):  # Closing tries again, and reports it.
        await trial.provider.remove(trial.sandbox.id)
    workdir = (trial.config.verifier.environment or trial.config.environment).workdir
    try:
        label = trial.label(f"v{trial.session.position}")
        sandbox, _ = await trial.start(label, spec, workdir)
        await _deliver(sandbox, saved, trial.secret("verify"))
        return await _test(trial, sandbox, workdir)
    except SandboxGone as gone:
        await trial.provider.remove(gone.id)
        raise Transient(FaultKind.SANDBOX_ERROR, str(gone)) from None


async def _collect(trial: Trial, *, wrecked: bool) -> list[archives.Member]:
    """Stop the agent, and give the files of every artifact, each at its own path."""
    members: list[archives.Member] = []
    workdir = trial.config.environment.workdir
    with _tolerating_damage(wrecked=wrecked):
        await _stop_the_agent(trial)
    for artifact in artifacts.declared(trial.config):
        with _tolerating_damage(wrecked=wrecked):
            path, archive = await artifacts.fetch(trial.sandbox, artifact, workdir)
            place = path.relative_to("/")
            members += await asyncio.to_thread(artifacts.moved, path, archive, place)
    return members


def _swapped(members: Iterable[archives.Member], swaps: dict[bytes, bytes]) -> bytes:
    """Pack the files into one archive, with the replacements made in each."""

    def swap(info: TarInfo, content: bytes) -> archives.Member:
        for old, new in swaps.items():
            content = content.replace(old, new)
        info.size = len(content)
        return info, content

    return archives.joined(starmap(swap, members))


@contextmanager
def _tolerating_damage(*, wrecked: bool) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        if not (wrecked and fault.kind in (FaultKind.SANDBOX_ERROR, "artifact_error")):
            raise


async def _deliver(sandbox: Sandbox, saved: bytes, key: str) -> None:
    """Unpack the artifacts. A folder replaces the image's own, so deleted files stay deleted."""
    tops = await asyncio.to_thread(archives.top_folders, saved)
    script = f"""if {commands.claimed(key)}; then cat >/dev/null; exit; fi
        for top in {shlex.join(f"/{top}" for top in tops)}; do
            rm -rf "$top"/* "$top"/.[!.]* "$top"/..?*
        done
        tar -C / -xf -; chmod 777 {shlex.join(f"/{top}" for top in tops)} /logs/verifier"""
    await sandbox.must("deliver the artifacts", script, saved)


async def _test(trial: Trial, sandbox: Sandbox, workdir: str | None) -> Logged:
    wanted, key = trial.config.verifier, trial.secret("verify")
    if trial.wanted.tests_in_image:
        script = f"{commands.claimed(key)} || {{ {_FRESH_LOGS}; chmod +x /tests/test.sh; }}"
        await sandbox.must("find /tests/test.sh", script)
    else:
        await trial.upload(sandbox, "tests", key, first=_FRESH_LOGS)
    seconds = min(wanted.timeout_sec, trial.recipe.limits.verify)
    env = fill_env(wanted.env, trial.variables.get)
    command = Command(key, "/tests/test.sh; :", seconds, wanted.user, workdir, env, fenced=False)
    try:
        result = await commands.run_once(sandbox, command)
    except Wrecked as why:
        raise Permanent(
            FaultKind.VERIFIER_ERROR, f"{sandbox.id} cannot run the tests: {why}"
        ) from None
    read = await sandbox.must("read the reward", rewards.READ)
    output = trial.hidden(result.output)
    logs = await _logs(trial, sandbox, workdir, output)
    try:
        if result.status is None:
            raise ValueError(f"The tests ran past their limit of {seconds:g} s.")
        verdict = rewards.verdict_of(read, trial.options.reward_key)
    except ValueError as error:
        kind = "verifier_timeout" if result.status is None else "no_reward"
        fault: Fault = Permanent(kind, f"{error} Their output ends: {ending_of(output, 1500)}")
        fault.logs = logs
        raise fault from None
    return Logged(verdict.reward, info=verdict.info, logs=logs)


async def _logs(trial: Trial, sandbox: Sandbox, workdir: str | None, output: str) -> bytes:
    """Pack the verifier's logs and the artifacts. One that cannot be fetched becomes a note."""
    wanted = {PurePosixPath("verifier"): Artifact(source=rewards.FOLDER)}
    for artifact in artifacts.declared(trial.config):
        name = artifact.destination or artifact.source.removeprefix("/logs/artifacts").lstrip("/")
        moved_to_main = {"service": "main"} if trial.wanted.verifier else {}
        wanted[PurePosixPath("artifacts", name)] = artifact.model_copy(update=moved_to_main)
    members = [archives.entry(_OUTPUT, output.encode())]
    for place, artifact in wanted.items():
        try:
            members += artifacts.moved(
                *await artifacts.fetch(sandbox, artifact, workdir, MAX_LOG), place
            )
        except Fault as fault:
            members += [archives.entry(f"{place}.left-out.txt", str(fault).encode())]
    return trial.logs(members)
