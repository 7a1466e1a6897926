"""The work that every contender gets."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Work:
    episodes: int
    calls: int
    """Model calls in an episode. A tool call follows each but the last."""
    delay: float
    """Seconds that a model call takes."""
    in_flight: int | None
    """None leaves it to the contender's default."""
    slots: int | None = None
    """Calls that a model server takes at once. None is any number."""

    def write(self, path: Path) -> None:
        """As NeMo Gym's rows. Each episode's counter starts at the episode's number."""
        path.write_text("".join(json.dumps(self._row(n)) + "\n" for n in range(self.episodes)))

    def _row(self, number: int) -> dict[str, Any]:
        prompt = f"Episode {number}: add 1 to the counter, {self.calls - 1} times."
        tools = [
            _tool("increment_counter", "Add to the counter.", count={"type": "integer"}),
            _tool("get_counter_value", "Read the counter."),
        ]
        request = {"input": [{"role": "user", "content": prompt}], "tools": tools}
        return {
            "responses_create_params": request,
            "initial_count": number,
            "expected_count": number + self.calls - 1,
        }


def _tool(name: str, description: str, **properties: object) -> dict[str, Any]:
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "name": name,
        "description": description,
        "parameters": schema | {"additionalProperties": False},
        "strict": True,
    }
