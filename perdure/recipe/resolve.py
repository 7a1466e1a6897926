"""From files and flags to one checked recipe, knowing where each value came from."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from perdure.core.errors import BadInput, suggest
from perdure.core.text import redact, shorten
from perdure.core.types import Json
from perdure.recipe import secrets
from perdure.recipe.agent import NAMED_PROMPTS
from perdure.recipe.schema import Recipe, flatten
from perdure.recipe.section import Section
from perdure.recipe.yaml_file import parse_yaml, read_yaml

RecipeSource: TypeAlias = str | Path | Mapping[str, Any]
_SHIPPED = Path(str(resources.files("perdure.configs")))


class Setting(NamedTuple):
    """One value that overrides the recipe's."""

    key: str
    value: Any
    origin: str

    @classmethod
    def parse(cls, text: str) -> "Setting":
        key, equals, value = text.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise BadInput(f"--set {text}: write KEY=VALUE, as in --set agent.max_turns=20.")
        return cls(key.strip(), parse_yaml(value, f"--set {key}", key.strip())[0], "--set")

    def as_layer(self) -> Json:
        layer = self.value
        for part in reversed(self.key.split(".")):
            layer = {part: layer}
        return dict(layer)

    def anchored(self) -> "Setting":
        """The same in any directory."""
        [(key, value)] = _anchored(self.as_layer(), Path.cwd()).items() or [(self.key, None)]
        return Setting(key, value, self.origin)


@dataclass
class Layers:
    """A recipe's keys as they pile up, later ones winning."""

    tree: Json = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    command_folder: Path = Path()

    def add(self, layer: Json, origin: str, folder: Path, lines: dict[str, int]) -> None:
        layer = _anchored(layer, folder)
        self.tree = _merged(self.tree, layer)
        if "agent.command" in flatten(layer):
            self.command_folder = folder
        self.origins |= dict.fromkeys(flatten(layer), origin)
        self.origins |= {key: f"{origin}, line {line}" for key, line in lines.items()}
        for key in {"environment", "agent"} & lines.keys():
            if f"{key}.type" in flatten(layer) and f"{key}.type" not in lines:
                self.origins[f"{key}.type"] = self.origins[key]

    def origin(self, key: str) -> str | None:
        inside = (where for name, where in self.origins.items() if name.startswith(f"{key}."))
        return self.origins.get(key) or next(inside, None)

    def check(self) -> Recipe:
        try:
            recipe = Recipe.model_validate(self.tree)
        except ValidationError as invalid:
            # A misspelt key is also the likeliest reason for a missing one.
            error = min(invalid.errors(), key=lambda e: e["type"] != "extra_forbidden")
            where = self.origin(".".join(map(str, error["loc"]))) or "The recipe"
            raise BadInput(f"{where}: {_explain(error)}") from None
        if secret := secrets.written_out(recipe):
            key, problem = secret
            raise BadInput(f"{self.origin(key) or 'The recipe'}: {problem}")
        return _with_files(recipe, self.command_folder)


def resolve(source: RecipeSource, settings: Iterable[Setting] = ()) -> Layers:
    layers = Layers()
    for layer in _read(source, Path.cwd(), []):
        layers.add(*layer)
    for setting in settings:
        layers.add(setting.as_layer(), setting.origin, Path.cwd(), {})
    return layers


def locate(name: str | Path, folder: Path) -> Path:
    """A recipe file, or else the shipped recipe of that name."""
    path = folder / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path.resolve()
    shipped = {recipe.stem: recipe for recipe in _SHIPPED.glob("*.yaml")}
    if found := shipped.get(str(name).removesuffix(".yaml")):
        return found
    nearby = [recipe.name for recipe in folder.glob("*.y*ml")]
    raise BadInput(
        f"There is no recipe file {path}, and no shipped recipe named {str(name)!r}. "
        + suggest(str(name), [*shipped, *nearby])
    )


def _read(
    source: RecipeSource, folder: Path, seen: list[Path]
) -> Iterator[tuple[Json, str, Path, dict[str, int]]]:
    """The layers of a recipe: what it extends, then itself."""
    if isinstance(source, Mapping):
        layer, origin, lines = dict(source), "The recipe", dict[str, int]()
    else:
        path = locate(source, folder)
        if path in seen:
            raise BadInput(f"{seen[-1]}: `extends` leads back to {path}. Remove one link.")
        (layer, lines), folder, seen = read_yaml(path), path.parent, [*seen, path]
        origin = f"{path.name} (shipped)" if folder == _SHIPPED else _nearby(path)
        if not isinstance(layer, dict):
            raise BadInput(f"{origin}: a recipe holds keys, such as `environment: counter`.")
    if (base := layer.pop("extends", None)) is not None:
        if not isinstance(base, str | Path):
            raise BadInput(f"{origin}: `extends` takes one file, or one shipped recipe's name.")
        yield from _read(base, folder, seen)
    yield layer, origin, folder, lines


def _nearby(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _anchored(layer: Json, folder: Path) -> Json:
    """Expand the short forms, and make paths absolute while their folder is still known."""
    layer = {k: v for k, v in layer.items() if v is not None or _section([k]) is None}
    for key in ("environment", "agent"):
        if isinstance(layer.get(key), str | type):
            layer[key] = {"type": layer[key]}
    if isinstance(layer.get("dataset"), str | Path):
        layer["dataset"] = str(folder / Path(layer["dataset"]).expanduser())
    if isinstance(desktop := layer.get("desktop"), dict) and isinstance(
        desktop.get("build"), str | Path
    ):
        layer["desktop"] = desktop | {"build": str(folder / Path(desktop["build"]).expanduser())}
    agent = layer.get("agent")
    if isinstance(agent, dict) and isinstance(prompt := agent.get("prompt"), str | Path):
        path = str(folder / Path(prompt).expanduser())
        layer["agent"] = agent | {"prompt": prompt if prompt in NAMED_PROMPTS else path}
    if isinstance(environment := layer.get("environment"), dict):
        kind = environment.get("type")
        if isinstance(kind, type):
            layer["environment"] = environment | {"type": f"{kind.__module__}:{kind.__qualname__}"}
        elif isinstance(kind, str) and ".py:" in kind:
            layer["environment"] = environment | {"type": str(folder / Path(kind).expanduser())}
    return layer


def _with_files(recipe: Recipe, folder: Path) -> Recipe:
    """A program on the host starts in an empty folder, so the files it names get full paths."""
    if not recipe.agent.host:
        return recipe
    program, *arguments = recipe.agent.command

    def anchored(word: str) -> str:
        return str(folder / word) if os.path.isfile(folder / word) else word  # noqa: PTH113

    command = [anchored(program) if "/" in program else program, *map(anchored, arguments)]
    return recipe.model_copy(update={"agent": recipe.agent.model_copy(update={"command": command})})


def _merged(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _merged(below.get(key), value) for key, value in above.items()}
    return above


def _section(path: Iterable[str | int]) -> type[Section] | None:
    section: Any = Recipe
    for key in path:
        section = getattr(getattr(section, "model_fields", {}).get(key), "annotation", None)
        section = next(iter(get_args(section)), section)
    return section if isinstance(section, type) and issubclass(section, Section) else None


def _explain(error: ErrorDetails) -> str:
    *parents, name = error["loc"]
    key = ".".join(map(str, error["loc"]))
    got = shorten(redact(repr(error["input"])), 60)
    if key.startswith(secrets.BY_VARIABLE):
        got = "what it is now"
    if error["type"] == "extra_forbidden" and (section := _section(parents)):
        beside = [*section.model_fields, *([] if parents else ["extends"])]
        hint = suggest(str(name), beside)
        every = flatten(Recipe(environment={"type": ""}).model_dump())
        if elsewhere := [known for known in every if known.endswith(f".{name}")]:
            hint = f"Did you mean {elsewhere[0]!r}?"
        return f"unknown key {key!r}. {hint}"
    if error["type"] == "missing":
        return f"{key} is missing. Add one such as `environment: {{type: 'my_env.py:MyEnv'}}`."
    if error["type"] == "model_type" and (section := _section(error["loc"])):
        return f"{key} holds keys ({', '.join(section.model_fields)}), not {got}."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}."
    if error["input"] is None:
        return f"{key} has no value. Give it one, or remove it."
    cure = " Put it in quotes." if error["type"] == "string_type" else ""
    return f"{key} {error['msg'].removeprefix('Input ').removeprefix('String ')}, not {got}.{cure}"
