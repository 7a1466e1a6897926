"""An episode of any length, whose state grows with every turn."""

import perdure
from tests.support.model import calls, says


class Archive(perdure.Environment):
    pages: list[str] = []

    @perdure.tool
    def read(self, size: int):
        self.pages.append(f"{len(self.pages):08}" * 16)
        return self.pages[-1][:8] * (size // 8)

    def verify(self, task, response):
        return len(self.pages)


def reads(turns, size):
    """Makes so many calls that each return `size` bytes, then stops."""
    return lambda r: calls(("read", {"size": size})) if len(r.results) < turns else says("done")


def prompt(size=8):
    return {"responses_create_params": {"input": "x" * size}}


def stored(folder):
    """Bytes of disk that the files take."""
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
