import asyncio
import threading
import time
from contextlib import aclosing
from email.utils import formatdate

import pytest
from aiohttp import web

from perdure.core.errors import Fault, Permanent, Transient, Unavailable
from perdure.core.urls import check_model_url
from perdure.models.faults import classify
from perdure.models.server import ModelServer
from tests.support.model import error, says
from tests.support.plugins import chat


async def complete(url):
    async with aclosing(ModelServer(check_model_url(url))) as server:
        await server.check()
        return await server.complete(chat, {"messages": []}, "episode", 1)


@pytest.mark.parametrize(
    "form", ["http://{}", "http://{}/", "http://{}/v1/", "{}/v1", " http://{}/v1/chat/completions"]
)
async def test_a_url_works_however_it_was_pasted(model, form):
    model.script = lambda _: says("hi")
    await complete(form.format(f"127.0.0.1:{model.port}"))

    assert model.requests[0].http.path == "/v1/chat/completions"


@pytest.mark.parametrize(
    "url",
    [
        "http://me:secret@a.test",
        "a.test/v1?key=secret",
        "a.test?api-version=1&key=secret",
        "ftp://a",
        "a:b",
        "",
    ],
)
def test_a_url_that_is_none_or_holds_a_secret_is_refused(url):
    with pytest.raises(ValueError) as refused:
        check_model_url(url)
    assert "secret" not in str(refused.value)


def dropped(request):
    request.http.transport.abort()
    return web.Response()


def failed(code):
    return {"status": "failed", "output": [], "error": {"code": code, "message": "It failed."}}


async def cut_short(request):
    response = web.StreamResponse(headers={"Content-Length": "100"})
    await response.prepare(request.http)
    await response.write(b'{"choices"')
    return dropped(request)


@pytest.mark.parametrize(
    ("script", "kind", "name"),
    [
        (dropped, Transient, "model_error"),
        (cut_short, Transient, "model_error"),
        (lambda _: web.Response(text="<html>"), Transient, "model_bad_reply"),
        (lambda _: web.Response(text="[" * 100_000), Transient, "model_bad_reply"),
        (
            lambda _: web.Response(body=b"not gzip", headers={"Content-Encoding": "gzip"}),
            Transient,
            "model_error",
        ),
        (lambda _: {"choices": []}, Transient, "model_bad_reply"),
        (lambda _: says("half", "insufficient_system_resource"), Transient, "model_bad_reply"),
        (lambda _: says(None, None), Transient, "model_bad_reply"),
        (lambda _: says("half", "abort"), Unavailable, "model_busy"),
        (lambda _: error(503, "paused"), Unavailable, "model_busy"),
        (lambda _: error(500, "OpenAIException - Connection error."), Unavailable, "model_busy"),
        (lambda _: failed("rate_limit_exceeded"), Unavailable, "model_busy"),
        (lambda _: failed("invalid_prompt"), Permanent, "content_filter"),
        (lambda _: failed("server_error"), Transient, "model_error"),
        (lambda _: {"error": {"code": 429, "message": "slow"}}, Unavailable, "model_busy"),
        (lambda _: web.Response(body=b" " * 65 * 2**20), Permanent, "model_bad_reply"),
        (lambda _: error(307, "", Location="/elsewhere"), Permanent, "model_refused"),
    ],
)
async def test_whatever_is_no_reply_is_a_fault_and_is_sent_once(model, script, kind, name):
    model.script = script
    with pytest.raises(Fault) as fault:
        await complete(model.url)

    assert (type(fault.value), fault.value.kind, len(model.requests)) == (kind, name, 1)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, '{"error": {"type": "exceed_context_size_error"}}', "context_overflow"),
        (
            400,
            "The decoder prompt (length 9) is longer than the maximum model length",
            "context_overflow",
        ),
        (400, "max_tokens must be at least 1, got -53.", "context_overflow"),
        (400, "max_tokens must be at least 1, got 0.", "model_rejected"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice', "model_refused"),
        (401, "", "model_refused"),
        (404, "The model `x` does not exist.", "model_refused"),
        (429, '{"error": {"code": "insufficient_quota"}}', "model_refused"),
        (429, "Request too large for this model: Limit 30000, Requested 50000", "context_overflow"),
        (413, "<html>", "context_overflow"),
        (
            400,
            '{"error": "The maximum prompt length is 9 but the request has 10."}',
            "context_overflow",
        ),
        (400, "Input tokens exceed the configured limit of 9 tokens.", "context_overflow"),
        (400, "Invalid 'input[3].output': string too long.", "context_overflow"),
        (
            400,
            '[{"error": {"message": "The input token count (10) exceeds 9."}}]',
            "context_overflow",
        ),
        (500, '{"error": {"code": "context_length_exceeded"}}', "context_overflow"),
        (
            400,
            '{"error": {"code": "content_filter", "message": "invalid model of context size"}}',
            "content_filter",
        ),
        (
            400,
            '{"error": {"innererror": {"code": "ResponsibleAIPolicyViolation"}}}',
            "content_filter",
        ),
        (400, "litellm.ContentPolicyViolationError", "content_filter"),
        (403, "This input was flagged by moderation.", "content_filter"),
        (403, "Forbidden", "model_forbidden"),
        (400, "At most 4 image(s) may be provided in one prompt.", "context_overflow"),
        (400, "At most 0 image(s) may be provided in one prompt.", "model_refused"),
        (429, "Insufficient balance. Please recharge.", "model_refused"),
        (429, "Too many requests for this context window of an invalid model", "model_busy"),
        (422, '{"error": {"type": "budget_exceeded"}}', "model_refused"),
        (429, "Budget has been exceeded! Current cost: 2", "model_refused"),
        (500, 'unexpected tokens remaining in message header: Some("to=f")', "unparseable_reply"),
        (500, "Context size has been exceeded.", "model_error"),
        (400, "[{'type': 'extra_forbidden', 'input': 'my context window'}]", "model_rejected"),
        (408, "", "model_error"),
        (504, "<html>", "model_error"),
    ],
)
def test_errors_are_told_apart(status, body, kind):
    assert classify("url", status, body, None).kind == kind


def test_retry_after_is_obeyed_as_seconds_or_a_date_with_jitter_and_a_cap():
    def wait(hint):
        return classify("url", 429, "", hint).retry_after

    waits = {wait("8") for _ in range(20)}
    assert len(waits) > 1 and all(8 <= seconds <= 10 for seconds in waits)
    assert 50 <= wait(formatdate(time.time() + 60, usegmt=True)) <= 75
    assert 120 <= wait("86400") <= 150
    assert all(0 < wait(hint) < 1 for hint in ("-1", "nan", "0"))
    assert wait(None) is wait("soon") is None


async def test_a_call_that_is_put_off_for_too_long_uses_up_tries(model, monkeypatch):
    monkeypatch.setattr("perdure.models.server._LONGEST_PAUSE", -1)
    model.script = lambda _: says("half", "abort")

    with pytest.raises(Transient, match="aborted"):
        await complete(model.url)


async def test_calls_to_a_frozen_server_are_given_up_though_no_new_one_starts(model, monkeypatch):
    monkeypatch.setattr("perdure.models.server.GIVE_UP", 0.1)
    monkeypatch.setattr("perdure.models.server._QUIET", 0.1)
    monkeypatch.setattr("perdure.models.server._PROBE_SECONDS", 0.5)
    thaw = threading.Event()
    answered = threading.Event()

    async def script(request):
        if request.history:
            return says("early")
        await asyncio.to_thread(answered.wait, 100)
        return thaw.wait(100) and says("late")

    model.script = script
    async with aclosing(ModelServer(model.url)) as server:
        watching = asyncio.create_task(server.watch())
        await server.up.wait()
        stuck = asyncio.create_task(server.complete(chat, {"messages": []}, "episode", 1))
        await server.complete(chat, {"messages": [{}]}, "another", 1)
        answered.set()
        with pytest.raises(Unavailable, match="does not answer within"):
            await stuck
        assert not server.up.is_set()
        thaw.set()
        await server.up.wait()
        watching.cancel()
