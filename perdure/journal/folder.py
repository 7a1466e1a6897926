"""The journal in a folder: a file for each object, synced and then linked into place."""

# ruff: noqa: PTH108, PTH120, PTH123 (pathlib would double the cost of each step's record)

import asyncio
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from perdure.core.home import keep_private


class FolderStore:
    poll = 0.05

    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.url = self._root.as_uri()

    def exists(self) -> bool:
        return self._root.is_dir()

    async def get(self, key: str) -> bytes | None:
        """Read on the event loop: a thread costs ten times the read, which mostly misses."""
        try:
            with open(f"{self._root}/{key}", "rb", buffering=0) as file:  # noqa: ASYNC230
                data = file.read()
        except FileNotFoundError:
            return None
        await asyncio.sleep(0)
        return data

    async def create(self, key: str, data: bytes) -> bool:
        return await asyncio.to_thread(_create, self._root, key, data)

    async def folders(self) -> list[str]:
        return [path.name for path in self._root.glob("*") if path.is_dir()]

    async def size(self, folder: str) -> int:
        files = (path for path in (self._root / folder).rglob("*") if path.is_file())
        return await asyncio.to_thread(sum, (path.stat().st_size for path in files))

    async def delete(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, self._root / folder)


def _create(root: Path, key: str, data: bytes) -> bool:
    """This uses plain system calls, and few. Each gives up the interpreter's lock."""
    path = f"{root}/{key}"
    folder = os.path.dirname(path)
    draft, new = f"{folder}/.{secrets.token_hex(8)}.draft", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        descriptor = os.open(draft, new, 0o666)
    except FileNotFoundError:
        _make_folder(Path(folder), root)
        descriptor = os.open(draft, new, 0o666)
    try:
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        # Unlike a rename, a link fails when the name is taken: the first writer wins.
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)
    _sync(folder)
    return True


def _make_folder(folder: Path, root: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, root)
        folder.mkdir(exist_ok=True)
        if folder == root:
            keep_private(root)
        _sync(folder.parent)


def _sync(folder: Path | str) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
