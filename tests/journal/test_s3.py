"""The journal on a real S3 server."""

import asyncio
import secrets
import socket

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from perdure.core.errors import BadInput
from perdure.journal.store import check_store, open_store
from tests.support.s3 import BUCKET, S3Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def url(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.mark.slow
async def test_of_many_writers_one_wins_and_all_read_its_bytes(url):
    store = open_store(url)
    await check_store(store)
    for key in map(str, range(2)):
        assert await store.get(key) is None
        won = await asyncio.gather(*(store.create(key, b"%d" % n) for n in range(4)))

        assert won.count(True) == 1
        assert await store.get(key) == b"%d" % won.index(True)


@pytest.mark.slow
async def test_a_write_that_is_sent_again_knows_itself_and_may_be_large(url):
    data = secrets.token_bytes(12 * 2**20)

    assert [await open_store(url).create("key", data) for _ in range(2)] == [True, True]
    assert await open_store(url + "/").get("key") == data
    assert await open_store(url + "x").get("key") is None


@pytest.mark.slow
async def test_a_wrong_key_or_bucket_is_named_and_is_not_an_empty_journal(url, monkeypatch):
    with pytest.raises(OSError, match="NoSuchBucket"):
        await open_store("s3://no-such-bucket").get("key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")
    with pytest.raises(OSError, match="SignatureDoesNotMatch"):
        await open_store(url).get("key")
    with pytest.raises(BadInput, match=f"{url} cannot be written.*SignatureDoesNotMatch"):
        await check_store(open_store(url))


@pytest.mark.parametrize(("on_a_miss", "message"), [(404, "overwrites"), (403, "s3:ListBucket")])
@pytest.mark.slow
async def test_a_server_that_cannot_hold_a_journal_is_refused(url, monkeypatch, on_a_miss, message):
    async def accept(request):
        status = on_a_miss if request.method == "GET" else 200
        return web.Response(status=status, headers={"ETag": '"1"'})

    async with RawTestServer(accept) as careless:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{careless.port}")
        with pytest.raises(BadInput, match=message):
            await check_store(open_store(url))


@pytest.mark.slow
def test_an_unreachable_store_is_named_before_anything_starts(url, alone, model):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        alone.env |= {"PERDURE_STORE": url, "AWS_ENDPOINT_URL": endpoint, **keys}
        for command in (
            ("run", "counter", "-o", "out", "--model-url", model.url),
            ("worker", "episodes"),
        ):
            said = alone.run(*command, status=2)
            assert url in said and f"S3 at {endpoint}: Connection refused" in said
    assert list(alone.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        ("s3://", {}, "should read s3://BUCKET/PREFIX"),
        ("s3://key:hunter22@bucket/runs", {}, "should read s3://BUCKET/PREFIX"),
        ("s3://bucket/../runs", {}, "should read s3://BUCKET/PREFIX"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL should read"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "http://127.0.0.1:99999"}, "URL should read"),
        ("s3://bucket", {"AWS_SESSION_TOKEN": "hunter22\n"}, "AWS_SESSION_TOKEN holds a line"),
        ("s3://bucket", {"AWS_SECRET_ACCESS_KEY": ""}, "needs both"),
        ("s3://bucket", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials"),
    ],
)
@pytest.mark.slow
def test_bad_settings_are_refused_before_any_request(url, monkeypatch, given, settings, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BadInput, match=message) as refusal:
        open_store(given)
    assert "hunter22" not in str(refusal.value)


@pytest.mark.slow
async def test_listing_and_deleting_touch_one_folder(url):
    store = open_store(url)
    for key in ("run/a/1", "run/b", "run2/a"):
        await store.create(key, b"123")

    assert (sorted(await store.folders()), await store.size("run")) == (["run", "run2"], 6)
    await store.delete("run")
    assert (await store.size("run"), await store.get("run2/a")) == (0, b"123")
