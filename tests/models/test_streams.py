"""Streamed calls: when they are made, and that they add up to the same reply."""

import json
import ssl
from contextlib import aclosing

import pytest
import trustme
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.errors import Fault, Transient, Unavailable
from perdure.models.api import ModelRequest
from perdure.models.receiving import events
from perdure.models.server import ModelServer
from perdure.recipe.schema import ModelSpec
from tests.support.model import ScriptedModel, calls, error, says
from tests.support.plugins import chat, responses

STREAM = ModelSpec(stream=True)


def delta(finish=None, choice=(), **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish, **dict(choice)}]}


def sse(*events):
    return ": keep-alive\r\n\r\n" + "".join(
        f"data: {json.dumps(event)}\r\n\r\n" for event in events
    )


def streaming(text):
    return lambda _: web.Response(body=text, content_type="text/event-stream")


async def assembled(data, size=7):
    async def chunks():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return await chat.assemble(events(chunks()))


async def call(model, settings=STREAM, api=chat):
    async with aclosing(ModelServer(model.url)) as server:
        return await server.complete(
            api, api.encode(ModelRequest({"input": []})), "episode", 1, settings
        )


@given(pieces=st.lists(st.text(), min_size=1), size=st.integers(1, 50))
async def test_text_comes_out_whole_wherever_the_stream_is_cut(pieces, size):
    events = [delta(role="assistant", content=piece) for piece in pieces]
    data = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)

    body = await assembled(data.encode(), size)

    assert body["choices"][0]["message"] == {"role": "assistant", "content": "".join(pieces)}


async def test_calls_signatures_and_token_ids_add_up():
    def piece(index, **function):
        return {"index": index, "function": function}

    signed = {"extra_content": {"google": {"thought_signature": "S"}}}
    events = [
        delta(
            thinking_blocks=[{"type": "thinking", "thinking": "h", "index": 0}],
            reasoning_content="h",
        )
        | {"prompt_token_ids": [1, 2]},
        delta(
            thinking_blocks=[{"type": "thinking", "thinking": "m", "signature": "T", "index": 0}],
            reasoning_content="m",
        ),
        delta(
            tool_calls=[
                piece(0, name="add", arguments="") | {"id": "a", "type": "function"} | signed
            ]
        ),
        delta(
            tool_calls=[piece(1, name="g", arguments="{") | {"id": "b"}], choice={"token_ids": [3]}
        ),
        delta(
            tool_calls=[piece(0, name="add", arguments="{}"), piece(1, name="et", arguments="}")]
        ),
        delta(
            "tool_calls",
            tool_calls=[piece(0, name="add", arguments="[]") | {"id": "c"}],
            choice={"token_ids": [4]},
        ),
        delta() | {"usage": {"prompt_tokens": 2, "completion_tokens": 2}},
    ]

    body = await assembled(sse(*events).encode())

    assert body["choices"][0]["message"] == {
        "role": "assistant",
        "content": None,
        "reasoning_content": "hm",
        "thinking_blocks": [{"type": "thinking", "thinking": "hm", "signature": "T"}],
        "tool_calls": [
            {
                "id": "a",
                "type": "function",
                "function": {"name": "add", "arguments": "{}"},
                **signed,
            },
            {"id": "b", "function": {"name": "get", "arguments": "{}"}},
            {"id": "c", "function": {"name": "add", "arguments": "[]"}},
        ],
    }
    reply = chat.decode(body, "1").reply
    assert (reply.tokens.sequence(()), reply.details["usage"]["total_tokens"]) == ((1, 2, 3, 4), 4)


@pytest.mark.parametrize(
    ("api", "name", "body"),
    [
        (chat, "chat", calls(("f", {"a": 1}), content="Now.", reasoning="Hm.")),
        (
            responses,
            "responses",
            {"status": "completed", "output": [{"type": "message", "content": "a"}]},
        ),
    ],
)
async def test_a_streamed_reply_has_the_items_of_a_plain_one(model, api, name, body):
    model.script = streaming("".join(api.events({}, body)).encode())

    assert (await call(model, api=api)).items == api.decode(body, "1").items
    assert model.requests[0].body["stream"] is True


async def test_calls_with_no_index_and_no_id_stay_apart():
    sent = [{"id": "", "function": {"name": "add", "arguments": f'{{"n": {n}}}'}} for n in (1, 2)]

    body = await assembled(sse(*(delta(tool_calls=[call]) for call in sent)).encode())

    assert body["choices"][0]["message"]["tool_calls"] == sent


async def test_a_character_that_is_split_between_events_is_joined(model):
    model.script = streaming(sse(delta(content="\ud83d"), delta("stop", content="\ude00")))

    assert (await call(model)).items[0]["content"][0]["text"] == "\U0001f600"


@pytest.mark.parametrize(
    ("api", "text", "kind"),
    [
        (chat, sse(delta(content="half")), Transient),
        (chat, sse(delta(content="half")) + "data: {\n\n", Transient),
        (chat, sse(delta(content="half"), {"error": {"message": "CUDA error"}}), Transient),
        (
            chat,
            sse(delta(content="half"), {"error": {"message": "Connection error.", "code": "500"}}),
            Unavailable,
        ),
        (
            responses,
            sse({"type": "response.created", "response": {"status": "in_progress"}}),
            Transient,
        ),
        (responses, sse({"type": "error", "code": "rate_limit_exceeded"}), Unavailable),
    ],
)
async def test_a_stream_that_breaks_off_is_no_reply(model, api, text, kind):
    model.script = streaming(text)
    with pytest.raises(Fault) as fault:
        await call(model, api=api)

    assert (type(fault.value), len(model.requests)) == (kind, 1)


@pytest.mark.parametrize(("setting", "streamed"), [(None, [None, True]), (False, [None, None])])
async def test_plain_http_streams_once_a_proxy_has_cut_a_call(model, setting, streamed):
    model.script = lambda _: says("a") if len(model.requests) > 1 else error(504, "timeout")
    async with aclosing(ModelServer(model.url)) as server:
        arguments = chat, {"messages": []}, "episode", 1, ModelSpec(stream=setting)
        with pytest.raises(Transient):
            await server.complete(*arguments)
        await server.complete(*arguments)

    assert [request.body.get("stream") for request in model.requests] == streamed


async def test_https_streams_as_far_as_the_server_allows(tmp_path, monkeypatch):
    def script(request):
        if "stream_options" in request.body:
            return error(422, "stream_options: extra inputs are not permitted")
        return (
            error(400, "You must be verified to stream.") if "stream" in request.body else says("a")
        )

    authority, model = trustme.CA(), ScriptedModel(script)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    model.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(model.tls)
    with model:
        async with aclosing(ModelServer(model.url.replace("http", "https"))) as server:
            for turn in (1, 2):
                await server.complete(chat, {"messages": []}, "episode", turn)

    assert [list(request.body)[1:] for request in model.requests] == [
        ["stream", "stream_options"],
        ["stream"],
        [],
        [],
    ]
