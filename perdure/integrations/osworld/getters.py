"""The built-in getters: what a metric compares."""

from typing import Any, Literal, Self

from pydantic import TypeAdapter, model_validator

from perdure.core.types import Value
from perdure.integrations.osworld.bench import Bench, FileName, Url
from perdure.recipe.values import Whole


class Getter(Value):
    async def get(self, bench: Bench) -> Any:
        """Give the value, or None for a missing file or a command that cannot be run."""
        raise NotImplementedError


class Rule(Getter):
    rules: Any

    async def get(self, bench: Bench) -> Any:
        return self.rules


class CommandOutput(Getter):
    type: Literal["vm_command_line", "vm_command_error"]
    command: str | list[str]
    shell: bool = False

    async def get(self, bench: Bench) -> Any:
        ran = await bench.guest.execute(self.command, self.shell)
        return ran and ran["output" if self.type == "vm_command_line" else "error"]


class VmFile(Getter):
    """A file from the guest. With lists, all are fetched, and `gives` picks the metric's."""

    path: str | list[str]
    dest: FileName | list[FileName]
    gives: list[Whole] = [0]

    @property
    def pairs(self) -> list[tuple[str, str]]:
        paths, names = ([v] if isinstance(v, str) else v for v in (self.path, self.dest))
        return list(zip(paths, names, strict=False))

    async def get(self, bench: Bench) -> Any:
        saved = []
        for path, name in self.pairs:
            data = await self._read(bench, path)
            saved.append(None if data is None else bench.save(name, data))
        given = [path for n, path in enumerate(saved) if n in self.gives]
        return given[0] if len(given) == 1 else given

    async def _read(self, bench: Bench, path: str) -> bytes | None:
        return await bench.guest.file(path)


class CloudFile(VmFile):
    @model_validator(mode="after")
    def _from_the_web(self) -> Self:
        for url, _ in self.pairs:
            TypeAdapter(Url).validate_python(url)
        return self

    async def _read(self, bench: Bench, path: str) -> bytes:
        return await bench.download(path)


class CacheFile(Getter):
    path: FileName

    async def get(self, bench: Bench) -> Any:
        return str(bench.folder / self.path)


GETTERS: dict[str, type[Getter]] = {
    "rule": Rule,
    "vm_command_line": CommandOutput,
    "vm_command_error": CommandOutput,
    "vm_file": VmFile,
    "cloud_file": CloudFile,
    "cache_file": CacheFile,
}
