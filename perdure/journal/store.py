"""Where the journal's bytes live. It needs no listing, no update and no delete."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from perdure.errors import BadInput


class Store(Protocol):
    """Methods raise OSError when the store cannot be reached or is full."""

    @property
    def url(self) -> str: ...

    def exists(self) -> bool: ...

    async def get(self, key: str) -> bytes | None: ...

    async def create(self, key: str, data: bytes) -> bool:
        """Store `data` whole and durably unless `key` exists. True if this call stored it."""


def open_store(url: str) -> Store:
    if "://" not in url:
        return FolderStore(Path(url).expanduser())
    if url.startswith(("file:///", "file://localhost/")):
        return FolderStore(Path(unquote(urlsplit(url).path)))
    raise BadInput(
        f"The journal cannot be kept at a {url.partition('://')[0]}:// URL like this one. "
        "Set PERDURE_STORE to a folder, or to file:///its/full/path."
    )


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self.url = self._root.as_uri()

    def exists(self) -> bool:
        return self._root.is_dir()

    async def get(self, key: str) -> bytes | None:
        try:
            return await asyncio.to_thread((self._root / key).read_bytes)
        except FileNotFoundError:
            return None

    async def create(self, key: str, data: bytes) -> bool:
        return await asyncio.to_thread(_create, self._root / key, data)


def _create(path: Path, data: bytes) -> bool:
    _make_folder(path.parent)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        # Unlike a rename, a link fails when the name is taken: the first writer wins.
        os.link(draft, path)
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)
    return True


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
