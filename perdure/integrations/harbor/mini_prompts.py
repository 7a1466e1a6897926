"""The prompt of the agent `mini-swe`: ours, a user's, or mini-SWE-agent's own."""

import ast
from importlib import metadata, resources
from pathlib import Path

from jinja2 import TemplateError

from perdure.core.errors import BadInput
from perdure.core.types import Json
from perdure.integrations.harbor.mini_swe import MiniPrompt, Wording, try_out
from perdure.integrations.scraping import sentence
from perdure.recipe.agent import OR_BUILTIN, AgentSpec
from perdure.recipe.yaml_file import read_yaml

_BUILTIN = Path(str(resources.files(__package__).joinpath("mini_swe.yaml")))
_UPSTREAM = "mini-swe-agent"
_TAKEN = {
    "agent": (
        "system_template",
        "instance_template",
        "step_limit",
        "max_consecutive_format_errors",
    ),
    "environment": ("env",),
    "model": ("observation_template", "format_error_template"),
}
_ELSEWHERE = {
    "wall_time_limit_seconds": "limits.agent",
    "timeout": "limits.command",
    "cwd": "the task's workdir",
    "model_kwargs": "model.sampling or model.extra_body",
}


def load(spec: AgentSpec) -> tuple[str, Json]:
    """Its name and its fields."""
    name, fields = spec.prompt, _fields(_BUILTIN)
    if name == "upstream":
        name, theirs = _upstream()
        fields |= theirs
    elif name != "builtin":
        name, fields = Path(name).name, fields | _fields(Path(name))
    prompt = MiniPrompt.read(fields, spec.prompt)
    try:
        try_out(prompt)
    except (TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise BadInput(f"{spec.prompt}: a template does not render: {error}. Mend it.") from None
    return name, prompt.model_dump(mode="json")


def _fields(path: Path) -> Json:
    tree, lines = read_yaml(path, "prompt")
    sections = {name: (tree.get(name) or {}) for name in _TAKEN} if isinstance(tree, dict) else {}
    if not (any(sections.values()) and all(isinstance(s, dict) for s in sections.values())):
        raise BadInput(f"{path} is not a prompt. Give it a key such as agent.instance_template.")
    fields = {"wording": tree["wording"]} if "wording" in tree else {}
    for name, section in sections.items():
        fields |= {key: section[key] for key in _TAKEN[name] if key in section}
        for key in _ELSEWHERE.keys() & section.keys():
            if section[key] and section[key] != {"drop_params": True}:
                where = f"{path}, line {lines.get(f'{name}.{key}', 1)}"
                raise BadInput(f"{where}: remove {name}.{key}, and use {_ELSEWHERE[key]}.")
    return fields


def _upstream() -> tuple[str, Json]:
    """Its package is read, never imported: importing it loads a user's .env file."""
    try:
        package = metadata.distribution(_UPSTREAM)
    except metadata.PackageNotFoundError:
        raise BadInput(
            "This recipe uses mini-SWE-agent's prompt, which is not installed. Install it "
            f"(pip install --no-deps {_UPSTREAM}==2.4.6), {OR_BUILTIN}"
        ) from None
    root = Path(str(package.locate_file("minisweagent")))
    try:
        fields = _fields(root / "config/mini.yaml") | _from_code(root)
    except (OSError, SyntaxError, ValueError, LookupError):
        raise BadInput(
            f"The prompt of {_UPSTREAM} {package.version} cannot be read. "
            f"Install version 2.4.6, {OR_BUILTIN}"
        ) from None
    return f"{_UPSTREAM} {package.version} mini.yaml", fields


def _from_code(root: Path) -> Json:
    """The tool and a few sentences that the model sees are in upstream's code, not its YAML."""
    tool: Json = {}
    sentences: list[str] = []
    for file in ("models/utils/actions_toolcall.py", "environments/local.py"):
        found: list[ast.expr] = []
        for node in ast.walk(ast.parse((root / file).read_text())):
            match node:
                case ast.Assign([ast.Name("BASH_TOOL")], value):
                    tool = ast.literal_eval(value)
                case (
                    ast.keyword("error", value)
                    | ast.Assign([ast.Name("error_msg")], value)
                    | ast.AugAssign(ast.Name("error_msg"), _, value)
                ):
                    found.append(value)
                case ast.Dict(keys, values):
                    pairs = zip(keys, values, strict=True)
                    found += [v for k, v in pairs if getattr(k, "value", "") == "exception_info"]
        sentences += filter(None, map(sentence, sorted(found, key=lambda node: node.lineno)))
    # A "not executed" note of its own stands between the two files' sentences.
    wording = dict(zip(Wording.model_fields, [*sentences[:4], *sentences[5:]], strict=True))
    return {"tool": {"type": "function", **tool["function"]}, "wording": wording}
