"""What Gym's package says about a server: its settings, its agent and its example rows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tests.interop.real import PACKAGES, SERVERS, block

Json = dict[str, Any]


@dataclass
class Shipped:
    name: str
    settings: Json
    top_level: Json
    agent: str | None
    rows: Path | None

    def config(self, judge_port: int) -> Json:
        """Its own block, unchanged but for the address. Each model that it names is a stub."""
        stub = {"stub": {"entrypoint": "app.py", "host": "127.0.0.1", "port": judge_port}}
        models = {name: {"responses_api_models": stub} for name in _models_in(self.settings)}
        policy = {
            "policy_base_url": f"http://127.0.0.1:{judge_port}/v1",
            "policy_api_key": "-",
            "policy_model_name": "scripted",
        }
        own = block("resources_servers", self.name, **self.settings)
        return policy | self.top_level | models | {"surveyed": own}


def every_server() -> list[str]:
    return sorted(path.parent.name for path in SERVERS.glob("*/app.py"))


def shipped(name: str) -> Shipped | None:
    """By the config that has example rows, and of those the one that is named after the server."""
    files = sorted((SERVERS / name).glob("configs/*.yaml"), key=lambda f: (f.stem != name, f.stem))
    found = [one for file in files for one in _described_in(name, file)]
    best = next((one for one in found if one.rows), next(iter(found), None))
    if best and not best.rows and (usual := SERVERS / name / "data/example.jsonl").exists():
        best.rows = usual
    return best


def _described_in(name: str, file: Path) -> Iterator[Shipped]:
    config = json.loads(json.dumps(yaml.safe_load(file.read_text()) or {}, default=str))
    blocks = [value for value in config.values() if isinstance(value, dict)]
    scalars = {key: value for key, value in config.items() if not isinstance(value, dict | list)}
    for instance, value in config.items():
        if isinstance(value, dict) and (settings := value.get("resources_servers", {}).get(name)):
            agents = [
                (kind, agent)
                for other in blocks
                for kind, agent in other.get("responses_api_agents", {}).items()
                if (agent.get("resources_server") or {}).get("name") == instance
            ]
            kind, agent = agents[0] if agents else (None, {})
            datasets = [*(agent.get("datasets") or ()), *(settings.get("datasets") or ())]
            paths = (PACKAGES / d["jsonl_fpath"] for d in datasets if d.get("type") == "example")
            yield Shipped(name, settings, scalars, kind, next(filter(Path.exists, paths), None))


def _models_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get("type") == "responses_api_models":
        yield value["name"]
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _models_in(inner)
