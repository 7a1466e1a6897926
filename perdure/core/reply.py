"""A model's reply, in the same terms whichever API it came from."""

from typing import Self

from perdure.core.tokens import Tokens
from perdure.core.types import Json, Value, Version


class Reply(Value):
    """A model's reply, less its items."""

    raw: Json
    """The body as the server sent it, less the token ids, which are in `tokens`."""
    details: Json
    """The same in the Responses API's terms: id, model, status, usage."""
    reasoning_field: str | None = None
    """Where a Chat Completions server put its reasoning, and so expects it back."""
    echo: Json | None = None
    """The fields of a Chat Completions message that its items cannot give back as they came."""
    ending: str | None = None
    """Why the reply is no finished answer, such as a cut-off, a filter or a refusal."""
    tokens: Tokens | None = None
    policy_version: Version | None = None

    def since(self, sequence: tuple[int, ...]) -> Self:
        """Less the token ids that the episode already has."""
        return self.model_copy(update={"tokens": self.tokens and self.tokens.since(sequence)})
