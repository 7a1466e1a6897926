"""The form of every stored object: a header line with version and digest, then a line of JSON."""

import hashlib
import json
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from perdure.core.errors import BadInput, DamagedJournal, invalid_field
from perdure.core.types import Value
from perdure.journal.upgrade import from_format_1

FORMAT = 2


class NewerFormat(BadInput):
    def __init__(self, what: str, found: int) -> None:
        super().__init__(
            f"{what} is in format {found}, and this Perdure reads up to {FORMAT}. "
            "Upgrade Perdure to open it."
        )


class Unreadable(BadInput):
    """An object is just as it was written, and holds something that this release does not know."""


class Sealed(NamedTuple):
    data: bytes
    digest: str


def seal(value: Value, *, sparse: bool = False) -> Sealed:
    """Serialise the value. `sparse` omits defaults, which makes them part of the format."""
    body = value.model_dump_json(exclude_defaults=sparse).encode() + b"\n"
    digest = _digest(body)
    return Sealed(json.dumps({"format": FORMAT, "digest": digest}).encode() + b"\n" + body, digest)


def unseal(data: bytes, kind: Any, name: str) -> tuple[Any, str]:
    first, _, body = data.partition(b"\n")
    try:
        header = json.loads(first)
        if header["format"] > FORMAT:
            raise NewerFormat(name, header["format"])
        whole = header["digest"] == _digest(body)
    except (ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise DamagedJournal(f"{name} is not what was written there. Restore it from a backup.")
    if header["format"] == 1:
        body = json.dumps(from_format_1(json.loads(body))).encode()
    try:
        return _reader(kind).validate_json(body), header["digest"]
    except ValidationError as invalid:
        raise Unreadable(
            f"{name} is whole, but a newer Perdure must have written it "
            f"({invalid_field(invalid)}). Upgrade Perdure to open it."
        ) from None


@cache
def _reader(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:32]
