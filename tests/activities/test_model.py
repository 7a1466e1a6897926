"""The simple agent and the model's wire, from the row to the request and back to the row."""

import base64
import json

import pytest

import perdure
from perdure.environments.counter import Counter
from tests.support.model import calls, error, follows_the_prompt, in_turn, says
from tests.support.tasks import task, tasks

ADD = ("increment_counter", {"count": 1})


def recipe(**sections):
    return {"environment": "counter", **sections}


def kinds(outcome):
    return [item["type"] for item in outcome.response.output]


async def test_calls_run_in_order_and_usage_is_summed(play, model):
    model.script = in_turn(calls(ADD, ("get_counter_value", {}), ADD), says("two"))
    outcome = await play(recipe(), task(2))

    assert model.requests[1].results == ['{"success": true}', '{"count": 1}', '{"success": true}']
    assert kinds(outcome) == ["function_call"] * 3 + ["function_call_output"] * 3 + ["message"]
    assert (outcome.reward, outcome.response.text) == (1, "two")
    assert outcome.response["usage"] == {
        "input_tokens": 20,
        "output_tokens": 6,
        "total_tokens": 26,
        "input_tokens_details": {"cached_tokens": None},
        "output_tokens_details": {"reasoning_tokens": None},
    }


async def test_nothing_is_invented_and_a_rows_tools_go_unchanged(play, model):
    tool = {"type": "function", "name": "increment_counter", "parameters": {}, "strict": True}
    model.script = in_turn(says("no"))
    await play(recipe(), task(0, tools=[tool], temperature=None))

    assert model.requests[0].body == {
        "model": "scripted",
        "messages": [{"role": "user", "content": "# add 0"}],
        "tools": [
            {
                "type": "function",
                "function": {"name": "increment_counter", "parameters": {}, "strict": True},
            }
        ],
    }
    assert "Authorization" not in model.requests[0].headers


async def test_unexecuted_calls_reach_the_verifier_after_exactly_one_model_call(play, model):
    model.script = in_turn(calls(ADD))
    pivot = {"environment": ExpectsACall, "agent": {"execute_tools": False}}
    outcome = await play(pivot, task(1))

    assert (outcome.reward, outcome.termination) == (1, "unexecuted_tool_calls")
    assert (kinds(outcome), len(model.requests)) == (["function_call"], 1)


class ExpectsACall(Counter):
    def verify(self, task, response):
        return self.count == 0 and response.tool_calls[0].arguments == '{"count": 1}'


@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_a_reasoning_only_reply_is_marked_and_verified(play, model, finish):
    model.script = in_turn(says(None, finish, reasoning_content="hmm"))
    outcome = await play(recipe(), task(0))

    assert (outcome.reward, outcome.termination) == (1, "incomplete_reasoning")
    assert outcome.response["status"] == "incomplete"
    assert outcome.response["metadata"]["ng_termination_reason"] == "incomplete_reasoning"
    assert (kinds(outcome), len(model.requests)) == (["reasoning"], 1)


async def test_the_calls_of_a_cut_off_reply_are_not_run(play, model):
    model.script = in_turn(calls(ADD, finish="length"))
    outcome = await play(recipe(), task(1))

    assert (outcome.reward, outcome.termination) == (0, "max_output_tokens")
    assert outcome.response["incomplete_details"] == {"reason": "max_output_tokens"}


async def test_at_the_turn_limit_the_last_calls_run_and_the_work_is_verified(play, model):
    model.script = lambda _: calls(ADD)
    outcome = await play(recipe(agent={"max_turns": 3}), task(3))

    assert (outcome.reward, outcome.termination, len(model.requests)) == (1, "max_turns", 3)


async def test_bad_calls_get_short_errors_and_the_row_keeps_the_raw_text(play, model):
    bad = ['{"count": 1', "[1]", "{}", "\x00☃" * 1_000_000, '{"count": "many"}', '{"cnt": 1}']
    wanted = [("increment_counter", arguments) for arguments in bad] + [("verify", {})]
    model.script = in_turn(calls(*wanted), calls(ADD), says("done"))
    outcome = await play(recipe(), task(1))

    errors = [json.loads(result)["error"] for result in model.requests[1].results]
    assert all(e.startswith("Invalid tool call arguments: ") and len(e) < 200 for e in errors[:6])
    assert errors[6] == "Unknown tool 'verify'. Choose from: get_counter_value, increment_counter."
    assert [call.arguments for call in outcome.response.tool_calls[:6]] == bad
    assert outcome.reward == 1


async def test_a_model_that_makes_only_bad_calls_is_stopped(play, model):
    nonsense = calls(("nonsense", {}))
    model.script = in_turn(nonsense, calls(ADD), nonsense, nonsense)
    outcome = await play(recipe(agent={"max_invalid_turns": 2}), task(1))

    assert (outcome.reward, outcome.termination, len(model.requests)) == (
        1,
        "invalid_tool_calls",
        4,
    )


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Expecting ',' delimiter: line 1"),
        (500, "Failed to parse tool call arguments as JSON"),
    ],
)
async def test_a_history_refused_for_its_arguments_is_an_ending(play, model, status, message):
    model.script = in_turn(calls(ADD, ("increment_counter", "{")), error(status, message))
    outcome = await play(recipe(), task(1))

    assert (outcome.reward, outcome.termination, len(model.requests)) == (1, "history_rejected", 2)


async def test_a_call_that_the_server_cannot_parse_earns_no_second_sample(play, model):
    model.script = in_turn(calls(ADD), error(500, "Failed to parse input at pos 22: <call>f({"))
    outcome = await play(recipe(), task(1))

    assert (outcome.reward, outcome.termination, len(model.requests)) == (1, "unparseable_reply", 2)


async def test_a_bad_call_that_the_server_took_is_not_blamed_for_a_later_error(play, model):
    model.script = in_turn(calls(("increment_counter", "{")), calls(ADD), error(400, "bad JSON"))

    assert (await play(recipe(), task(1))).kind == "model_rejected"


async def test_a_full_context_ends_the_turn_unless_it_is_the_first_call(play, model):
    def full():
        return error(400, "This model's maximum context length is 4096 tokens.")

    model.script = in_turn(calls(ADD), full())
    later = await play(recipe(), task(1))
    model.script = in_turn(full())
    at_once = await play(recipe(), task(0))

    assert (later.reward, later.termination) == (1, "context_overflow")
    assert (at_once.step, at_once.kind) == ("model", "context_overflow")
    assert len(model.requests) == 3


async def test_a_filter_ends_the_turn_unless_it_is_the_task_that_was_flagged(play, model):
    model.script = in_turn(calls(ADD), error(403, "It was flagged by moderation."))
    later = await play(recipe(), task(1))
    model.script = lambda _: error(403, "It was flagged by moderation.")
    at_once = await play(recipe(), task(0))

    assert (later.reward, later.termination, at_once.kind) == (
        1,
        "content_filter",
        "content_filter",
    )


async def test_one_forbidden_task_does_not_halt_the_run(client, model):
    rows = tasks(4)
    first = rows[0]["responses_create_params"]["input"][0]["content"]
    model.script = lambda r: error(403, "No.") if r.prompt == first else follows_the_prompt(r)
    run = await client.run(recipe(concurrency=1), rows)

    assert [outcome.termination async for outcome in run] == ["model_forbidden"] + ["completed"] * 3


async def test_a_signature_comes_back_on_every_later_turn_and_stays_out_of_the_row(play, model):
    def signed(seal):
        reply = calls(ADD)
        reply["choices"][0]["message"]["tool_calls"][0]["extra_content"] = seal
        return reply

    model.script = in_turn(signed("first seal"), signed("second seal"), says("done"))
    outcome = await play(recipe(), task(2))

    sent = [m["tool_calls"][0] for m in model.requests[2].history if m["role"] == "assistant"]
    assert [call["extra_content"] for call in sent] == ["first seal", "second seal"]
    assert (outcome.reward, "seal" in json.dumps(outcome.row)) == (1, False)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": ADD[0]}])
async def test_a_forced_call_holds_for_the_first_turn_only(play, model, choice):
    model.script = in_turn(calls(ADD), says("done"))
    await play(recipe(), task(1, tool_choice=choice))
    await play(recipe(model={"extra_body": {"tool_choice": choice}}), task(1))

    assert [r.body["tool_choice"] == "auto" for r in model.requests] == [False, True] * 2


async def test_a_fixed_seed_gives_each_repeat_its_own_and_the_same_in_every_run(client, model):
    async def seeds(seed):
        model.requests.clear()
        run = await client.run(
            recipe(repeats=2, model={"extra_body": {"seed": seed}}), [task(0)] * 2
        )
        assert len([outcome async for outcome in run]) == 4
        return {request.body["seed"] for request in model.requests}

    model.script = lambda _: says("done")
    first = await seeds(42)

    assert (len(first), 42 in first) == (4, True)
    assert first == await seeds(42) and not first & await seeds(43)


async def test_a_server_error_is_retried_and_then_a_typed_failure(play, model):
    model.script = lambda _: error(500, "CUDA out of memory", Retry_After="0")
    outcome = await play(recipe(), task(0))

    assert len(model.requests) == 6
    assert {
        k: v for k, v in outcome.row.items() if k.startswith("_ng_failure_") and "resp" not in k
    } == {
        "_ng_failure_class": "environment_server_failed",
        "_ng_failure_terminal": False,
        "_ng_failure_stage": "agent",
        "_ng_failure_message": f"{model.url}/chat/completions answered 500: CUDA out of memory",
    }
    assert outcome.row["perdure"]["failure"]["kind"] == "model_error"


async def test_the_responses_api_gets_items_as_they_are(play, model):
    thought = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "abc"}
    call = {"type": "function_call", "call_id": "c", "name": ADD[0], "arguments": '{"count":1}'}
    answer = {"type": "message", "content": [{"type": "output_text", "text": "ok"}]}
    usage = {
        "input_tokens": 5,
        "output_tokens": 2,
        "output_tokens_details": {"reasoning_tokens": 1},
    }
    model.script = lambda r: {"output": [answer] if r.results else [thought, call], "usage": usage}
    settings = {
        "api": "responses",
        "sampling": {"max_output_tokens": 9},
        "extra_body": {"top_k": 2},
    }
    outcome = await play(recipe(model=settings), task(1))

    second = model.requests[1]
    assert second.http.path == "/v1/responses"
    assert second.body["input"][1:3] == [thought, call]
    assert (second.body["max_output_tokens"], second.body["top_k"]) == (9, 2)
    assert (outcome.reward, outcome.response.text) == (1, "ok")
    assert outcome.response["usage"]["output_tokens_details"] == {"reasoning_tokens": 2}


class Camera(perdure.Environment):
    def seed(self, task):
        return ["Look:", perdure.Image(b"first")]

    @perdure.tool
    def snap(self):
        return perdure.Image(b"\xff" * 4_000_000, "image/jpeg")

    def verify(self, task, response):
        return 1


async def test_large_images_pass_from_a_row_a_seed_and_a_tool(play, model):
    def url(data, kind="png"):
        return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"

    picture = {"type": "input_image", "image_url": url(b"\x01" * 4_000_000)}
    row = {"responses_create_params": {"input": [{"role": "user", "content": [picture]}]}}
    model.script = in_turn(calls(("snap", {})), says("a wall"))
    outcome = await play({"environment": Camera}, row)

    history = model.requests[1].history
    assert [message["role"] for message in history] == ["user", "user", "assistant", "tool", "user"]
    assert [history[n]["content"][-1]["image_url"]["url"] for n in (0, 1, 4)] == [
        picture["image_url"],
        url(b"first"),
        url(b"\xff" * 4_000_000, "jpeg"),
    ]
    assert outcome.row["responses_create_params"]["input"][1]["content"][0]["text"] == "Look:"


async def test_half_a_character_from_the_model_is_stored(play, model):
    model.script = in_turn(says("cut \ud83d"))

    assert (await play(recipe(), task(0))).response.text == "cut \ufffd"
