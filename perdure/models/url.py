"""A model server's address, however it was pasted."""

import re
from urllib.parse import urlsplit


def check_url(text: str) -> str:
    """The URL without a route or last slash. Raises ValueError."""
    text = text.strip()
    url = urlsplit(text if "://" in text else f"http://{text}")
    if url.username or url.password or url.query:
        raise ValueError(
            "a model URL is stored with the run, so it cannot hold a password or a query. "
            "Put the key in OPENAI_API_KEY"
        )
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or " " in text:
        raise ValueError(f"{text!r} is not a URL like http://127.0.0.1:8000/v1")
    path = re.sub(r"/(chat/completions|responses|models)$", "", url.path.rstrip("/"))
    return f"{url.scheme}://{url.netloc}{path}"


def possible_bases(url: str) -> list[str]:
    """Where the API may be, likeliest first: people leave `/v1` off, and some servers have none."""
    return [url] if re.search(r"/v\d", urlsplit(url).path) else [f"{url}/v1", url]
