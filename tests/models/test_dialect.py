"""Requests that are mended for their server: the output limit, the key, the URL and the proxy."""

import asyncio
import base64
from contextlib import aclosing

import pytest

from perdure.core.errors import BadInput, Permanent, Unavailable
from perdure.core.urls import check_model_url, proxy_for
from perdure.models.server import ModelServer
from perdure.recipe.schema import ModelSpec
from tests.support.model import ScriptedModel, calls, counted, error, says
from tests.support.plugins import chat


async def call(url, settings=None, **fields):
    async with aclosing(ModelServer(check_model_url(url))) as server:
        return await server.complete(chat, {"messages": [], **fields}, "episode", 1, settings)


def limits(model):
    return [request.body.get("max_tokens") for request in model.requests]


@pytest.mark.parametrize(
    ("said", "second"),
    [
        (
            "Maximum context length is 4096 tokens, and your request has 1000 input tokens, so 4000 is too large.",
            3096,
        ),
        (
            "Maximum context length is 4096 tokens. You requested 5000 (1000 in the messages, 4000 in the completion).",
            3096,
        ),
        (
            "Over the maximum context length of 4096 tokens: 1000 tokens from the input messages and 4000 for the completion.",
            3096,
        ),
        ("input length and `max_tokens` exceed context limit: 1000 + 4000 > 4096", 3096),
        (
            "Maximum context length is 4096 tokens. You requested 4000 output tokens, with at least 97 input tokens.",
            None,
        ),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 1000 and 4000", None),
    ],
)
async def test_an_output_limit_that_overfills_the_window_is_lowered_to_fit(model, said, second):
    model.script = lambda _: says("long", "length") if len(model.requests) > 1 else error(400, said)

    assert (await call(model.url, max_tokens=4000)).reply.ending == "context_overflow"
    assert limits(model) == [4000, second]


@pytest.mark.parametrize(
    ("status", "said"),
    [
        (
            400,
            "Maximum context length is 4096 tokens, and your request has 5000 input tokens, so 4000 is too large.",
        ),
        (400, "Maximum context length is 4096 tokens."),
        (429, "Request too large: Limit 4000, Requested 9000."),
    ],
)
async def test_a_prompt_that_cannot_fit_is_not_sent_again(model, status, said):
    model.script = lambda _: error(status, said)
    with pytest.raises(Permanent) as fault:
        await call(model.url, max_tokens=4000)

    assert (fault.value.kind, limits(model)) == ("context_overflow", [4000])


@pytest.mark.parametrize(("written", "ending"), [(64, "max_output_tokens"), (63, None)])
async def test_a_call_that_used_the_whole_output_limit_was_cut_off(model, written, ending):
    model.script = lambda _: counted(calls(("f", {})), 40, written)

    assert (await call(model.url, max_tokens=64)).reply.ending == ending


async def test_a_server_that_refuses_an_exact_fit_gets_no_limit(model):
    def script(request):
        said = "Over the maximum context length of 4096 tokens: 1000 tokens from the input and {}."
        limit = request.body.get("max_tokens")
        return error(400, said.format(limit)) if limit else says("a")

    model.script = script

    assert (await call(model.url, max_tokens=4000)).reply.ending is None
    assert limits(model) == [4000, 3096, None]


async def test_the_limit_is_renamed_once_a_server_has_demanded_it(model):
    refusal = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    model.script = lambda r: error(400, refusal) if "max_tokens" in r.body else says("a")
    async with aclosing(ModelServer(model.url)) as server:
        for turn in (1, 2):
            await server.complete(chat, {"messages": [], "max_tokens": 9}, "episode", turn)

    assert [request.body.get("max_completion_tokens") for request in model.requests] == [None, 9, 9]


async def test_the_recipes_key_and_headers_are_read_for_each_call(model, monkeypatch):
    model.script = lambda _: says("a")
    settings = ModelSpec(key_variable="TEAM_KEY", headers={"X-Team": "red ${TEAM_TOKEN}"})
    monkeypatch.setenv("OPENAI_API_KEY", "another")
    monkeypatch.setenv("TEAM_TOKEN", "t")
    async with aclosing(ModelServer(model.url)) as server:
        for key in ("old", "new"):
            monkeypatch.setenv("TEAM_KEY", key)
            await server.complete(chat, {"messages": []}, "episode", 1, settings)

    sent = [
        (request.headers["Authorization"], request.http.headers["X-Team"])
        for request in model.requests
    ]
    assert sent == [("Bearer old", "red t"), ("Bearer new", "red t")]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"key_variable": "UNSET_KEY"}, "model.key_variable needs the variable UNSET_KEY"),
        ({"headers": {"X-A": "${UNSET_KEY}"}}, "model.headers.X-A needs the variable UNSET_KEY"),
        ({"headers": {"X-A": "a\r\nX-B: b"}}, "model.headers.X-A holds characters"),
    ],
)
async def test_a_header_that_cannot_be_made_is_named_before_the_run(client, model, settings, said):
    with pytest.raises(BadInput, match=said):
        await client.run({"extends": "counter", "model": settings})

    assert not model.requests


class Azure(ScriptedModel):
    def add_routes(self, router):
        router.add_post("/openai/deployments/mine/chat/completions", self._answer)


async def test_azures_form_of_url_keeps_its_version_and_gets_its_header(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    with Azure(lambda _: says("a")) as model:
        await call(
            f"127.0.0.1:{model.port}/openai/deployments/mine/chat/completions?api-version=2024-10-21"
        )

    [request] = model.requests
    assert (request.http.query_string, request.headers["api-key"]) == (
        "api-version=2024-10-21",
        "k",
    )


@pytest.mark.parametrize(
    ("host", "proxied"),
    [
        ("10.1.2.3", False),
        ("11.1.2.3", True),
        ("[fd00::1]", False),
        ("a.inside.test", False),
        ("outside.test", True),
        ("127.0.0.2", False),
        ("localhost", False),
    ],
)
def test_no_proxy_takes_names_and_ranges_and_plain_loopback_is_direct(monkeypatch, host, proxied):
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", ".inside.test, 10.0.0.0/8,fd00::/8")

    assert proxy_for(f"http://{host}:8000/v1") == ("http://proxy.test:3128" if proxied else None)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_gets_its_password_and_no_message_shows_it(monkeypatch, scheme):
    heard = []

    async def refuse(reader, writer):
        heard.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        port = proxy.sockets[0].getsockname()[1]
        monkeypatch.setenv(f"{scheme}_proxy", f"http://ann:sesame@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        async with aclosing(ModelServer(f"{scheme}://model.test/v1")) as server:
            with pytest.raises(Unavailable, match="503") as down:
                await server.check()

    assert b"Proxy-Authorization: Basic " + base64.b64encode(b"ann:sesame") in heard[0]
    assert "sesame" not in str(down.value)
