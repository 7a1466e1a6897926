"""Which of Gym's dialects a server speaks, read from its OpenAPI document."""

import json
from dataclasses import dataclass
from typing import Self

from perdure.core.types import Json

_CLOSERS = ("close_session", "end_session", "close")


@dataclass(frozen=True)
class Profile:
    stepwise: bool = False
    """The server has /reset and /step, and judges each of the model's replies as it comes."""
    typed: bool = False
    """The server lets the caller choose a session's id at the seed."""
    own_seed: bool = True
    """This is false if the server seeds with Gym's default handler, which keeps nothing."""
    closers: tuple[str, ...] = ("close_session",)
    stateless: bool = False
    """The server says that its verifier needs no session."""

    @classmethod
    def of(cls, routes: Json, stateless: bool) -> Self | None:
        """Work out the profile, or give None if the routes are not a resources server's."""
        if {"/seed_session", "/verify"} <= routes.keys():
            body = json.dumps(routes["/seed_session"].get("post", {}).get("requestBody"))
            return cls(
                typed="/ResourcesSeedSessionRequest" in body,
                own_seed="/BaseSeedSessionRequest" not in body,
                closers=tuple(r for r in _CLOSERS if f"/{r}" in routes),
                stateless=stateless,
            )
        if {"/reset", "/step"} <= routes.keys():
            return cls(stepwise=True, closers=())
        return None
