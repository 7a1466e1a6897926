"""The reward that a task's tests wrote. Anything short of a finite number is a failure, never 0."""

import json
import math

from perdure.core.text import one_line
from perdure.core.types import Verdict

FOLDER = "/logs/verifier"
READ = f"""for file in reward.json reward.txt; do
    if [ -f {FOLDER}/$file ]; then
        echo $file; head -c 65536 {FOLDER}/$file | tr '\\0' '?'; printf '\\0'
    fi
done"""


def verdict_of(read: bytes, key: str | None = None) -> Verdict:
    """Parse READ's output, or raise ValueError. `key` is `environment.reward_key`."""
    parts = (part.partition("\n") for part in read.decode(errors="replace").split("\0") if part)
    files = {file: text for file, _, text in parts}
    if not files:
        raise ValueError(f"The tests wrote neither reward.txt nor reward.json in {FOLDER}.")
    rewards = _numbers(*next(iter(files.items())))
    if key is None and len(rewards) == 1:
        [key] = rewards
    elif key is None and "reward" not in rewards and "reward.txt" in files:
        rewards |= _numbers("reward.txt", files["reward.txt"])
    if (key := key or "reward") not in rewards:
        raise ValueError(
            f"The tests wrote no reward named {key!r}, only {one_line(', '.join(rewards), 300)}. "
            "Set environment.reward_key to the one that is the score."
        )
    each = {f"reward_{name}": value for name, value in rewards.items() if name != "reward"}
    return Verdict(rewards[key], info={"rewards": rewards} | each)


def _numbers(file: str, text: str) -> dict[str, float]:
    try:
        given = json.loads(text) if file == "reward.json" else float(text)
        named = given if isinstance(given, dict) else {"reward": given}
        rewards = {name: value + 0.0 for name, value in named.items()}
    except (ValueError, TypeError, OverflowError, RecursionError):
        rewards = {}
    if not rewards or not all(map(math.isfinite, rewards.values())):
        raise ValueError(f"{file} should hold finite numbers, not {one_line(text, 100)!r}.")
    return rewards
