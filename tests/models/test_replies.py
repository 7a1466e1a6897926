"""How a reply ended, in each server's words."""

import pytest

from perdure.core.types import Response
from perdure.models.finish import PutOff
from perdure.models.text_calls import TextCall, text_call
from tests.support.model import calls, says
from tests.support.plugins import chat, responses


def through_a_proxy(reason, native, place="provider_specific_fields"):
    body, hidden = says("half", reason), {"native_finish_reason": native}
    body["choices"][0] |= {place: hidden} if place else hidden
    return body


def without_tokens(body):
    return body | {"usage": {"prompt_tokens": 700, "completion_tokens": 0}}


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        *((says("a", reason), None) for reason in ("stop", "STOP", "end_turn", "eos_token")),
        (says("a", "length"), "max_output_tokens"),
        (says("a", "model_context_window_exceeded"), "context_overflow"),
        (says("a", "sensitive"), "content_filter"),
        (says("a a a", "repetition"), "repetition"),
        (says(None, refusal="No."), "refusal"),
        (says("", "function_call_filter: MALFORMED_FUNCTION_CALL"), "unparseable_reply"),
        (through_a_proxy("stop", "MALFORMED_FUNCTION_CALL"), "unparseable_reply"),
        (through_a_proxy("stop", "repetition"), "repetition"),
        (through_a_proxy("stop", "completed", None), None),
        (through_a_proxy("length", "completed", None), "max_output_tokens"),
        (through_a_proxy("content_filter", "A_NEW_KIND_OF_HARM"), "content_filter"),
        (without_tokens(says(None, "content_filter")), "content_filter"),
        (says(""), None),
    ],
)
def test_a_finish_reason_gives_its_ending(body, ending):
    reply = chat.decode(body, "1").reply

    assert reply.ending == ending
    # Gym's servers refuse any other reason.
    assert (reply.details["incomplete_details"] or {}).get("reason") in (
        None,
        "max_output_tokens",
        "content_filter",
    )


@pytest.mark.parametrize(
    ("body", "error"),
    [
        *((says("half", reason), ValueError) for reason in (None, "", "network_error", "novel")),
        (through_a_proxy("stop", "error"), ValueError),
        (through_a_proxy("error", "stop"), ValueError),
        (through_a_proxy("abort", "stop"), PutOff),
        (through_a_proxy("stop", "novel", None), ValueError),
        (without_tokens(says(None)), ValueError),
        (without_tokens(says("")), ValueError),
        (says("half", "abort"), PutOff),
        (says("half", "server_interrupted"), PutOff),
        (through_a_proxy("stop", "abort"), PutOff),
    ],
)
def test_a_reply_that_is_not_known_to_have_ended_well_is_a_fault(body, error):
    with pytest.raises(error):
        chat.decode(body, "1")


def message(**part):
    return {"type": "message", "content": [part]}


def test_the_responses_api_has_the_same_endings_and_faults():
    def ending(**body):
        return responses.decode(
            {"output": [message(type="output_text", text="a")]} | body, "1"
        ).reply.ending

    assert ending() is None
    assert ending(status="incomplete") == "max_output_tokens"
    assert (
        ending(status="incomplete", incomplete_details={"reason": "content_filter"})
        == "content_filter"
    )
    assert ending(output=[message(type="refusal", refusal="No.")]) == "refusal"
    for body in (
        {"status": "incomplete", "output": []},
        {"status": "incomplete", "incomplete_details": {"reason": "novel"}},
        {"output": [], "usage": {"input_tokens": 9, "output_tokens": 0}},
    ):
        with pytest.raises(ValueError):
            ending(**body)
    with pytest.raises(PutOff):
        ending(status="cancelled")


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("Plan.\n</think>\n\n{}", "\n\n{}"),
        ('He said "go".</think>{"a": 1}', '{"a": 1}'),
        ("</think>{}", "{}"),
        ("<think></think>{}", "{}"),
        ('{"tag": "</think>"}', '{"tag": "</think>"}'),
        ("Close it with `</think>` at the end.", "Close it with `</think>` at the end."),
        ("Use <think> and </think>.", "Use <think> and </think>."),
    ],
)
def test_reasoning_that_the_template_opened_is_not_the_answer(content, text):
    assert Response({"output": chat.decode(says(content), "1").items}).text == text


def test_the_last_thing_said_is_never_a_blank_turn():
    turns = [calls(("note", {}), content="It is 12."), says(" \n")]
    output = [item for body in turns for item in chat.decode(body, "1").items]

    assert Response({"output": output}).text == "It is 12."


@pytest.mark.parametrize("arguments", ["", " \n"])
def test_blank_arguments_are_no_arguments(arguments):
    assert chat.decode(calls(("f", arguments)), "1").items[0]["arguments"] == "{}"


@pytest.mark.parametrize("name", ["token_ids", "response_token_ids"])
def test_sampled_ids_are_read_under_vllms_name_and_sglangs(name):
    body = says("a")
    body["choices"][0] |= {"prompt_token_ids": [1, 2], name: [3]}
    reply = chat.decode(body, "1").reply

    assert (reply.tokens.prompt, reply.tokens.generation) == ((1, 2), (3,))
    assert "token_ids" not in str(reply.raw)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ('Sure.\n<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>', TextCall.SOUND),
        ("<tool_call>\n<function=add>\n<parameter=n>\n1", TextCall.SOUND),
        ("<tool_call>add\n<arg_key>n</arg_key>", TextCall.SOUND),
        ('[TOOL_CALLS][{"name": "add", "arguments": {}}]', TextCall.SOUND),
        ("[TOOL_CALLS]add[ARGS]{}", TextCall.SOUND),
        ('<|python_tag|>{"name": "add", "parameters": {}}', TextCall.SOUND),
        ("<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{}", TextCall.SOUND),
        (
            "<\uff5ctool\u2581call\u2581begin\uff5c>function<\uff5ctool\u2581sep\uff5c>add\n",
            TextCall.SOUND,
        ),
        ('<minimax:tool_call>\n<invoke name="add">', TextCall.SOUND),
        ("assistantcommentary to=functions.add json{}", TextCall.SOUND),
        ('```json\n{"name": "add", "arguments": {}}\n```', TextCall.SOUND),
        ("[add(n=1)]", TextCall.SOUND),
        ('I will add.\n```json\n{"name": "add", "arguments": {}}\n```', TextCall.SOUND),
        ('<\uff5cDSML\uff5cfunction_calls>\n<\uff5cDSML\uff5cinvoke name="add">', TextCall.SOUND),
        ("<|tool_call_start|>[add(n=1)]", TextCall.SOUND),
        ('functools[{"name": "add", "arguments": {}}]', TextCall.SOUND),
        ("<function=math.add>{}", TextCall.SOUND),
        ("<tool_call>\n<function=unheard_of>", TextCall.MISWRITTEN),
        ('One writes {"name": "add", "arguments": {}} to call it.', None),
        ('<tool_call>{"name": "add", "arguments": {n: 1}}</tool_call>', TextCall.MISWRITTEN),
        ('<tool_call>{"name": "unheard_of", "arguments": {}}', TextCall.MISWRITTEN),
        ("I would add them, but no <tool_call> is needed here.", None),
        ('{"name": "add", "age": 3}', None),
        ("[1, 2]", None),
    ],
)
def test_a_call_that_was_left_in_the_text_is_found(text, found):
    assert text_call(text, ["add", "math.add"]) is found
