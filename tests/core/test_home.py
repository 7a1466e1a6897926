import subprocess

import pytest

from perdure.core.home import make_home
from perdure.journal.folder import FolderStore


def mode(path):
    return path.stat().st_mode & 0o777


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)


def seen_by_git(folder):
    subprocess.run(["git", "init", "-q", folder], check=True)
    listed = ["git", "-C", folder, "ls-files", "--others", "--exclude-standard"]
    return subprocess.run(listed, check=True, capture_output=True, text=True).stdout.split()


OLD = ("temporal/state.db", "temporal/users.lock", "journal/.probe", "journal/r/plans/000000")


@pytest.mark.parametrize("files", [(), OLD])
def test_a_home_new_or_old_is_private_and_ignored(tmp_path, files):
    if files:
        write(tmp_path / "state", *files)
    make_home(tmp_path / "state")
    write(tmp_path / "state/journal", "later/plans/000000")
    make_home(tmp_path / "state")

    assert (mode(tmp_path / "state"), seen_by_git(tmp_path)) == (0o700, [])


def test_in_a_folder_of_the_users_only_our_parts_are_closed(tmp_path):
    write(tmp_path, "notes.txt", *OLD)
    make_home(tmp_path)

    assert [mode(tmp_path / part) for part in (".", "temporal", "journal")] == [0o755, 0o700, 0o700]
    assert seen_by_git(tmp_path) == ["notes.txt"]


def test_the_users_own_temporal_and_journal_stay_as_they_are(tmp_path):
    write(tmp_path, "temporal/worker.py", "journal/may.txt")
    make_home(tmp_path)

    assert {mode(tmp_path / part) for part in (".", "temporal", "journal")} == {0o755}
    assert seen_by_git(tmp_path) == ["journal/may.txt", "temporal/worker.py"]


@pytest.mark.parametrize("place", ["working", "home"])
def test_the_working_and_home_folders_stay_even_when_empty(tmp_path, monkeypatch, place):
    write(tmp_path)
    monkeypatch.chdir(tmp_path) if place == "working" else monkeypatch.setenv("HOME", str(tmp_path))
    make_home(tmp_path)

    assert (mode(tmp_path), list(tmp_path.iterdir())) == (0o755, [])


async def test_a_journal_elsewhere_is_closed_only_if_perdure_makes_it(tmp_path):
    write(tmp_path / "given", "notes.txt")
    for name in ("given", "made"):
        await FolderStore(tmp_path / name).create("r/plans/000000", b"x")

    assert (mode(tmp_path / "given"), mode(tmp_path / "made")) == (0o755, 0o700)
    assert seen_by_git(tmp_path) == ["given/notes.txt", "given/r/plans/000000"]
