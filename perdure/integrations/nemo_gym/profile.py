"""Which of Gym's dialects a server speaks, read from its OpenAPI document."""

import json
from dataclasses import dataclass
from typing import Self

from perdure.core.types import Json

_CLOSERS = ("close_session", "end_session", "close")


@dataclass(frozen=True)
class Profile:
    stepwise: bool = False
    """It has /reset and /step, and judges each of the model's replies as it comes."""
    typed: bool = False
    """It takes a seed under an id of the caller's."""
    own_seed: bool = True
    """False for Gym's default handler, which keeps nothing."""
    closers: tuple[str, ...] = ("close_session",)
    stateless: bool = False
    """It says that its verifier needs no session."""

    @classmethod
    def of(cls, routes: Json, stateless: bool) -> Self | None:
        """None if these are not the routes of a resources server."""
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
