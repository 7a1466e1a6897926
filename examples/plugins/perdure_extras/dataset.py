"""Tasks as `[[task]]` tables in a TOML file."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import perdure


class TomlTasks(perdure.DatasetFormat):
    def rows(self, path: Path) -> Iterator[tuple[str, dict]]:
        for number, task in enumerate(tomllib.loads(path.read_text("utf-8-sig"))["task"], 1):
            request = {"input": task.pop("prompt", None)}
            yield f"{path}, task {number}", task | {"responses_create_params": request}
