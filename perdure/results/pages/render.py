"""Writing a page, a piece at a time, so that its images are never all in memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from jinja2 import FileSystemLoader, StrictUndefined
from jinja2.sandbox import SandboxedEnvironment

from perdure.core.errors import BadInput
from perdure.core.files import replacing
from perdure.core.text import printable
from perdure.journal import images
from perdure.journal.files import Files
from perdure.results.formatting import figure, interval
from perdure.results.transcript import Entry


async def write_page(path: Path, template: str, files: Files, **values: object) -> None:
    if path.is_dir() or not path.parent.is_dir():  # noqa: ASYNC240
        raise BadInput(f"{path} cannot be written. Name a file in a folder that exists.")
    pages = SandboxedEnvironment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        enable_async=True,
        trim_blocks=True,
    )
    pages.filters |= {"printable": printable, "scenes": _scenes, "inline": partial(_inline, files)}
    pages.filters |= {"figure": figure, "interval": interval}
    with replacing(path) as file:
        async for piece in pages.get_template(template).generate_async(values):
            file.write(piece.encode(errors="replace"))


def _scenes(entries: list[Entry]) -> Iterator[tuple[tuple[str, ...], list[Entry]]]:
    """Yield each image with the entries that follow it: what the model said and did."""
    shown: tuple[str, ...] = ()
    following: list[Entry] = []
    for entry in entries:
        following.append(
            entry._replace(
                text=entry.text.replace("[input_image]", "") if entry.images else entry.text
            )
        )
        if entry.images:
            yield shown, following
            shown, following = entry.images, []
    yield shown, following


async def _inline(files: Files, url: str) -> str:
    if images.REFERENCE.fullmatch(url):
        return await images.as_data_url(files, url)
    return url if images.INLINE.fullmatch(url) else ""
