"""The journal in an S3 bucket, on any server that has conditional writes."""

import asyncio
import atexit
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import cached_property

import obstore.store
from obstore.exceptions import AlreadyExistsError, BaseError

from perdure.core.errors import BadInput
from perdure.core.text import one_line, redact

_URL = re.compile(r"(?i:s3)://([A-Za-z0-9][\w.-]*)((?:/[\w=+-][\w.=+-]*)*)/?", re.ASCII)
_ENDPOINT = re.compile(r"https?://(?:[\w.-]+|\[[\w:.]+\])(?::(\d{1,5}))?(?:/[\w./-]*)?", re.ASCII)

_LISTING = 2**30
"""A listing gets the time of a transfer this large."""

# obstore's threads enter Python to hand over a result, and abort it if it is exiting by then.
atexit.register(time.sleep, 0.2)


class S3Store:
    poll = 0.5

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise BadInput(
                "PERDURE_STORE should read s3://BUCKET/PREFIX, in letters, digits and . _ - = +. "
                "The server's address goes in AWS_ENDPOINT_URL, and keys in their own variables."
            )
        self.url = f"s3://{parts[1]}{parts[2]}"
        _check_credentials(self.url)
        self._name, self._prefix, self._endpoint = parts[1], parts[2].lstrip("/"), _endpoint()

    @cached_property
    def _bucket(self) -> obstore.store.S3Store:
        """Make the client on first use, because it reads all of the system's certificates."""
        try:
            return obstore.store.S3Store(
                self._name,
                prefix=self._prefix or None,
                config={"endpoint": self._endpoint} if self._endpoint else {},
                client_options={
                    "allow_http": self._endpoint.startswith("http://"),
                    "timeout": timedelta(minutes=10),
                },
                # This covers a stale connection. The step waits out any longer outage.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )
        except BaseError as error:
            raise BadInput(f"The AWS_ settings for {self.url} are wrong: {_said(error)}") from None

    def exists(self) -> bool:
        return True

    async def get(self, key: str) -> bytes | None:
        async with self._request(0) as deadline:
            try:
                found = await self._bucket.get_async(key)
                deadline.reschedule(_deadline(found.meta["size"]))
                return bytes(await found.bytes_async())
            except FileNotFoundError as missing:
                if "NoSuchBucket" in str(missing):
                    raise
                return None

    async def create(self, key: str, data: bytes) -> bool:
        async with self._request(len(data)):
            try:
                await self._bucket.put_async(key, data, mode="create", use_multipart=False)
                return True
            except AlreadyExistsError:
                pass
        # What is in the way may be this very write, whose reply was lost, or one that then failed.
        if (winner := await self.get(key)) is None:
            raise OSError(f"Another write to {key} was under way.")
        return winner == data

    async def folders(self) -> list[str]:
        async with self._request(_LISTING):
            return list((await self._bucket.list_with_delimiter_async())["common_prefixes"])

    async def size(self, folder: str) -> int:
        async with self._request(_LISTING):
            return sum(
                [found["size"] async for page in self._bucket.list(folder) for found in page]
            )

    async def delete(self, folder: str) -> None:
        async with self._request(_LISTING):
            async for page in self._bucket.list(folder, chunk_size=1000):
                await self._bucket.delete_async([found["path"] for found in page])

    @asynccontextmanager
    async def _request(self, size: int) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout_at(_deadline(size)) as deadline:
                yield deadline
        except (BaseError, OSError) as error:
            raise OSError(
                f"S3 at {self._endpoint or 'AWS'}: {_said(error) or 'no answer'}. "
                "Check the bucket, AWS_ENDPOINT_URL, AWS_REGION and the keys."
            ) from None


def _deadline(size: int) -> float:
    """Give a deadline that soon notices a silent server, yet lets a large record through."""
    return asyncio.get_running_loop().time() + 20 + size / 200_000


def _check_credentials(url: str) -> None:
    """Raise BadInput without credentials, or obstore asks a cloud metadata address for minutes."""
    given = os.environ.get
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_REGION"):
        if not re.fullmatch("[!-~]*", given(name, "")):
            raise BadInput(f"{name} holds a line break, a space or the like. Set it again.")
    if bool(given("AWS_ACCESS_KEY_ID")) != bool(given("AWS_SECRET_ACCESS_KEY")):
        raise BadInput(f"{url} needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    by_role = given("AWS_ROLE_ARN") and given("AWS_WEB_IDENTITY_TOKEN_FILE")
    by_pod = given("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") or (
        given("AWS_CONTAINER_CREDENTIALS_FULL_URI")
        and given("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")
    )
    by_machine = given("AWS_EC2_METADATA_DISABLED", "").lower() == "false"
    if not (given("AWS_ACCESS_KEY_ID") or by_role or by_pod or by_machine):
        raise BadInput(
            f"There are no credentials for {url}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_EC2_METADATA_DISABLED=false to use this machine's role. ~/.aws is not read."
        )


def _endpoint() -> str:
    names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if not (name := next(filter(os.environ.get, names), None)):
        return ""
    if not (parts := _ENDPOINT.fullmatch(url := os.environ[name])) or int(parts[1] or 0) >= 2**16:
        raise BadInput(f"{name} should read https://HOST[:PORT], or http:// for a plain server.")
    return url.rstrip("/")


def _said(error: Exception) -> str:
    """Give the server's own error text if there is any, and else the root cause."""
    text = redact(str(error))
    reply = re.search(r"<Code>(\w+)</Code>\s*<Message>(.*?)\.?</Message>", text, re.DOTALL)
    causes = re.findall(r'message: "([^"\\]+)"', text)
    return one_line(
        f"{reply[1]}: {reply[2]}" if reply else (causes or text.split("\n")[:1])[-1], 300
    )
