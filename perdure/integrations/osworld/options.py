"""The recipe's `desktop`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from perdure.core.urls import check_address, check_proxy_url
from perdure.recipe.section import Count, Number, Program, Section, Whole, Word, as_word

DESKTOP = "desktop"
Port = Annotated[Count, Field(lt=2**16)]


class DesktopSpec(Section):
    image: str | None = None
    build: str | None = None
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
    password: Word = "password"
    proxy: Annotated[str, AfterValidator(check_proxy_url)] | None = None
