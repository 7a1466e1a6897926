"""What a task's steps and checks have to work with."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import httpx
from pydantic import AfterValidator, Field

from perdure.core.errors import Transient
from perdure.core.text import one_line
from perdure.integrations.osworld.guest import Guest, fetch
from perdure.integrations.osworld.options import DesktopSpec
from perdure.integrations.osworld.places import trusted
from perdure.journal.files import Files, digest_of


def _inside(name: str) -> str:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
        raise ValueError("it should be a plain file name")
    return name


FileName = Annotated[str, AfterValidator(_inside)]
Url = Annotated[str, Field(pattern="^https?://")]


@dataclass(frozen=True)
class Bench:
    guest: Guest
    desktop: DesktopSpec
    screen: list[int]
    proxy: str | None
    folder: Path
    """This folder is on the worker, and lasts for one step. OSWorld calls it the cache."""
    files: Files

    def save(self, name: str, data: bytes) -> str:
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return str(path)

    async def download(self, url: str) -> bytes:
        """Download a URL once for each run, so that all repeats get the same file."""
        name = f"download-{digest_of(url.encode())}"
        if (data := await self.files.recall(name)) is not None:
            return data
        try:
            async with httpx.AsyncClient(verify=trusted(), follow_redirects=True) as http:
                reply = (await fetch(http, "GET", url, 600)).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            cause = one_line(f"{url} cannot be fetched. {type(error).__name__}: {error}", 600)
            raise Transient("download_failed", cause, retry_after=5) from None
        return await self.files.remember(name, reply.content)
