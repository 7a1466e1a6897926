"""Token ids for trainers, kept exactly and in linear space.

Each call's prompt repeats the one before it, so only the part that is new is stored.
"""

from collections.abc import Iterator, Sequence
from typing import Self

from perdure.core.types import Json, Value

FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")


class Tokens(Value):
    """The token ids of one model call."""

    shared: int = 0
    """The prompt begins with this many of the previous call's prompt and generation ids."""
    prompt: tuple[int, ...]
    """These ids are the rest of the prompt."""
    generation: tuple[int, ...]
    log_probs: tuple[float | None, ...] | None = None
    echo: bool = False
    """Whether the ids came on the message itself, and so go back to the server with it."""

    def since(self, previous: Sequence[int]) -> Self:
        """Give these tokens without the prefix that the prompt shares with `previous`."""
        pairs = enumerate(zip(previous, self.prompt, strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(len(previous), len(self.prompt)))
        return self.model_copy(update={"shared": shared, "prompt": self.prompt[shared:]})

    def sequence(self, previous: tuple[int, ...]) -> tuple[int, ...]:
        return previous[: self.shared] + self.prompt + self.generation


def with_tokens(
    items: Sequence[Json], tokens: Sequence[tuple[int, Tokens]], *, sending: bool
) -> list[Json]:
    """Give the items, with NeMo Gym's token fields on the one at each index in `tokens`."""
    whole = list(items)
    if not sending or any(call.echo for _, call in tokens):
        for index, fields in _expanded(tokens):
            whole[index] = whole[index] | fields
    return whole


def _expanded(tokens: Sequence[tuple[int, Tokens]]) -> Iterator[tuple[int, Json]]:
    sequence: tuple[int, ...] = ()
    for index, call in tokens:
        values = (sequence[: call.shared] + call.prompt, call.generation, call.log_probs)
        yield index, {k: list(v) for k, v in zip(FIELDS, values, strict=True) if v is not None}
        sequence = call.sequence(sequence)
