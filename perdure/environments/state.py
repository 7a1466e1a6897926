"""Saving an environment's fields as JSON. State that would not come back equal is a fault."""

from perdure.core.errors import FaultKind, Permanent
from perdure.core.text import one_line, parse_json
from perdure.core.types import Json
from perdure.environments.environment import Environment

_DATA = (bool, int, float, str, bytes, list, tuple, set, dict)
_TYPE_IT = "Give each field the exact type of what it holds, such as dict[int, tuple[int, int]]."


def from_json(kind: type[Environment], text: str | bytes) -> Environment:
    return kind.model_validate_json(text, by_name=True)


def save(environment: Environment) -> Json:
    kind = type(environment)
    try:
        text = environment.model_dump_json(round_trip=True, by_alias=False, warnings=False)
        state: Json = parse_json(text)
        again = from_json(kind, text)
    except ValueError as error:
        problem = f"The fields of {kind.__name__} cannot be saved: {one_line(str(error), 300)}"
        raise Permanent(FaultKind.ENVIRONMENT_ERROR, f"{problem}. {_TYPE_IT}") from None
    private = environment.__pydantic_private__ or {}
    for key in [*kind.model_fields, *(k for k, v in private.items() if isinstance(v, _DATA))]:
        was, now = getattr(environment, key), getattr(again, key, None)
        if was != now and repr(was) != repr(now):
            was, now = (one_line(repr(value), 80) for value in (was, now))
            cure = "Only fields are saved: drop the underscore." if key in private else _TYPE_IT
            problem = f"{kind.__name__}.{key} is {was}, but would come back as {now}"
            raise Permanent(FaultKind.ENVIRONMENT_ERROR, f"{problem}. {cure}")
    return state
