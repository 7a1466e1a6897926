"""Reading the body of an HTTP request, up to a limit."""

import json

from aiohttp import web

from perdure.core.text import parse_json
from perdure.core.types import Json


class TooLarge(Exception):
    pass


async def read_object(request: web.Request, most: int) -> Json:
    """Raises TooLarge or ValueError."""
    data = bytearray()
    while (request.content_length or 0) <= most and len(data) <= most:
        if not (chunk := await request.content.readany()):
            break
        data += chunk
    if max(len(data), request.content_length or 0) > most:
        raise TooLarge(f"The body is over {most >> 20} MiB, the limit.")
    try:
        body = parse_json(data.decode(json.detect_encoding(data)))
    except ValueError as error:
        raise ValueError(f"the body cannot be read as JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body should be a JSON object")
    return body
