"""The recipe's `desktop` section, and the options of the desktop environment."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from perdure.core.plugins import MAY_CHANGE, Options
from perdure.core.urls import check_address, check_proxy_url
from perdure.recipe.schema import Recipe
from perdure.recipe.values import (
    Count,
    EnvironmentUrl,
    Number,
    Program,
    RecipePath,
    Whole,
    Word,
    as_word,
)
from perdure.recipe.variables import names_in

DESKTOP = "desktop"
Port = Annotated[Count, Field(lt=2**16)]


def _not_a_variable(password: str) -> str:
    if names_in([password]):
        raise ValueError(
            "it takes no variable: the model is told it, so it is no secret. "
            "Write it out, and use it for nothing but the desktop"
        )
    return password


class DesktopSpec(Options):
    image: str | None = None
    build: Annotated[RecipePath | None, MAY_CHANGE] = None
    start: Program = []
    cpus: Number | None = None
    memory_mb: Count | None = None
    guest: Annotated[str, AfterValidator(check_address), BeforeValidator(as_word)] = (
        "127.0.0.1:5000"
    )
    browser_port: Port = 9222
    vlc_port: Port = 8080
    pause: Number = 2.0
    ready_bytes: Whole = 0
    password: Annotated[Word, AfterValidator(_not_a_variable)] = "password"
    proxy: Annotated[str, AfterValidator(check_proxy_url)] | None = None


class DesktopOptions(Options):
    url: Annotated[EnvironmentUrl | None, MAY_CHANGE] = None
    """This is a fixed desktop's server. Without it, each episode gets a desktop in a sandbox."""


def desktop_of(recipe: Recipe) -> DesktopSpec:
    return recipe.section(DESKTOP, DesktopSpec)
