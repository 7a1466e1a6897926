"""The parts of a recipe, and how each is stored with a run and read back."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, ClassVar, Self, TypeVar, cast, get_args

from pydantic import ConfigDict, PrivateAttr

from perdure.core.plugins import Options
from perdure.core.registry import Seam
from perdure.core.types import Json

O = TypeVar("O", bound=Options)  # noqa: E741
DIGEST = "_digest"


class Section(Options):
    def as_stored(self) -> Json:
        """Give plain data, with every default written out, since a release may change one."""
        return self.model_dump() | {name: part.as_stored() for name, part in self._parts()}

    @classmethod
    def restore(cls, stored: Json | Self) -> Self:
        """Read stored data with no checks, so that a stricter release still opens an old run."""
        if not isinstance(stored, dict):
            return stored
        parts: Json = {
            name: section.restore(value)
            for name, value in stored.items()
            if isinstance(value, dict) and (section := cls.section_at(name))
        }
        return cast(Self, cls.model_construct(**stored | parts))

    @classmethod
    def section_at(cls, name: str | int) -> "type[Section] | None":
        hint: Any = getattr(cls.model_fields.get(str(name)), "annotation", None)
        hint = next(iter(get_args(hint)), hint)
        return hint if isinstance(hint, type) and issubclass(hint, Section) else None

    def plugin_sections(self, prefix: str = "") -> Iterator[tuple[str, "PluginSection"]]:
        """Yield each section inside this one that names a plug-in, with its dotted key."""
        for name, part in self._parts():
            if isinstance(part, PluginSection):
                yield prefix + name, part
            yield from part.plugin_sections(f"{prefix}{name}.")

    def _parts(self) -> Iterator[tuple[str, "Section"]]:
        return ((name, part) for name, part in self if isinstance(part, Section))


class PluginSection(Section):
    """A section that names a plug-in. The keys that are not its own are that plug-in's options."""

    model_config = ConfigDict(extra="allow")
    SEAM: ClassVar[Seam]
    KEY: ClassVar[str] = "type"
    _digest: str | None = PrivateAttr(None)

    @property
    def plugin_name(self) -> str:
        return str(getattr(self, self.KEY))

    @property
    def digest(self) -> str | None:
        """Give the digest of the plug-in's code, or None if it is shipped."""
        return self._digest

    def find(self) -> type[Any]:
        """Give the class that is named. Raises Unavailable if this process lacks it."""
        return self.SEAM.find(self.plugin_name, self._digest)

    def plugin(self) -> type[Any]:
        return self.SEAM.plugin_for(self.find())

    def options(self, kind: type[O]) -> O:
        return read_options(kind, self.model_extra)

    def with_options(self, options: Options, digest: str | None) -> Self:
        own = {name: getattr(self, name) for name in type(self).model_fields}
        return self.restore(own | options.model_dump(mode="json", by_alias=True) | {DIGEST: digest})

    def as_stored(self) -> Json:
        return super().as_stored() | ({DIGEST: self._digest} if self._digest else {})

    @classmethod
    def restore(cls, stored: Json | Self) -> Self:
        if not isinstance(stored, dict):
            return stored
        section = super().restore({key: value for key, value in stored.items() if key != DIGEST})
        section._digest = stored.get(DIGEST)
        return section


def read_options(kind: type[O], checked: Json | None) -> O:
    """Convert options to `kind`. They were checked when their recipe was read."""
    options: O = _read_options(kind, json.dumps(checked or {}))
    return options


@lru_cache(256)
def _read_options(kind: type[Options], text: str) -> Any:
    return kind.model_validate_json(text, extra="ignore")
