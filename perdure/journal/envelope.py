"""The form of every stored object: a header line with version and digest, then a line of JSON."""

import hashlib
import json
from typing import NamedTuple, TypeVar

from perdure.core.errors import BadInput, DamagedJournal
from perdure.core.types import Value
from perdure.journal.upgrade import FROM_FORMAT_1

FORMAT = 2
V = TypeVar("V", bound=Value)


class NewerFormat(BadInput):
    def __init__(self, what: str, found: int) -> None:
        super().__init__(
            f"{what} is in format {found}, and this Perdure reads up to {FORMAT}. "
            "Upgrade Perdure to open it."
        )


class Sealed(NamedTuple):
    data: bytes
    digest: str


def seal(value: Value, *, sparse: bool = True) -> Sealed:
    """A sparse object leaves defaults out, so those defaults are part of the format."""
    body = value.model_dump_json(exclude_defaults=sparse).encode() + b"\n"
    digest = _digest(body)
    return Sealed(json.dumps({"format": FORMAT, "digest": digest}).encode() + b"\n" + body, digest)


def unseal(data: bytes, kind: type[V], name: str) -> tuple[V, str]:
    first, _, body = data.partition(b"\n")
    try:
        header = json.loads(first)
        if header["format"] > FORMAT:
            raise NewerFormat(name, header["format"])
        if header["digest"] == _digest(body):
            if header["format"] == 1 and (upgrade := FROM_FORMAT_1.get(kind.__name__)):
                body = json.dumps(upgrade(json.loads(body))).encode()
            return kind.model_validate_json(body), header["digest"]
    except (ValueError, KeyError, TypeError):
        pass
    raise DamagedJournal(f"{name} is not what was written there. Restore it from a backup.")


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:32]
