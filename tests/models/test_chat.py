import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.types import EpisodeId
from perdure.journal.envelope import seal, unseal
from perdure.journal.episode import EpisodeState
from perdure.journal.record import (
    AgentAction,
    Record,
    Replied,
)
from perdure.models.api import ModelRequest
from tests.support.model import calls, says
from tests.support.plugins import chat


def sent_back(body):
    answer = chat.decode(body, "1")
    record = Replied(action=AgentAction(answer.items), reply=answer.reply)
    episode = EpisodeState(EpisodeId("run", 0, 0)).after(
        unseal(seal(record).data, Record, "")[0], "", 0
    )
    [message] = chat.encode(
        ModelRequest({"input": episode.transcript.history()}, episode.transcript.reasoning_field)
    )["messages"]
    return message


words = st.text(min_size=1).filter(str.strip)


@given(
    text=st.none() | st.text(),
    thought=st.fixed_dictionaries({})
    | st.dictionaries(st.sampled_from(["reasoning", "reasoning_content"]), st.text(), max_size=1),
    wanted=st.lists(st.tuples(st.text(), words), min_size=1, max_size=3),
)
def test_a_reply_goes_back_to_the_server_as_it_came(text, thought, wanted):
    body = calls(*wanted, content=text, **thought)

    assert sent_back(body) == body["choices"][0]["message"]


@pytest.mark.parametrize(
    ("reply", "back"),
    [
        (says("a", reasoning="r"), {"content": "a", "reasoning": "r"}),
        (
            says("a", reasoning="r", reasoning_content="r"),
            {"content": "a", "reasoning_content": "r"},
        ),
        (says("a", reasoning="r", reasoning_content=None), {"content": "a", "reasoning": "r"}),
        (says("<think>\nr\n</think>\n\na"), {"content": "<think>\nr\n</think>\n\na"}),
    ],
)
def test_reasoning_goes_back_once_under_the_servers_own_name(reply, back):
    assert [item["type"] for item in chat.decode(reply, "1").items] == ["reasoning", "message"]
    assert sent_back(reply) == {"role": "assistant", **back}


@pytest.mark.parametrize(
    ("reply", "kinds"),
    [
        (says(None), ["message"]),
        (says("\n\n", reasoning="r"), ["reasoning"]),
        (says("<think>never closed", "length"), ["reasoning"]),
        (says("I write <think> in prose"), ["message"]),
        (says([{"type": "text", "text": "parts"}], tool_calls=None), ["message"]),
    ],
)
def test_odd_replies_become_the_right_items(reply, kinds):
    assert [item["type"] for item in chat.decode(reply, "1").items] == kinds


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Hm.\n</think>\n\n"},
        {"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "a"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "hm", "signature": "S"}]},
        {"reasoning": "hm", "reasoning_details": [{"type": "reasoning.encrypted", "data": "S"}]},
    ],
)
def test_unknown_fields_and_signatures_go_back_too(fields):
    body = calls(("f", {}), ("g", {}), **fields)
    message = body["choices"][0]["message"]
    message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "S"}}

    assert sent_back(body) == message
    assert "signature" not in str(chat.decode(body, "1").items)


def test_a_plain_reply_is_not_stored_twice_and_its_empty_fields_are_not_sent_back():
    body = says("a", refusal=None, tool_calls=[], annotations=[])

    assert chat.decode(body, "1").reply.echo is None
    assert sent_back(body) == {"role": "assistant", "content": "a"}


@pytest.mark.parametrize(
    ("roles", "sent"),
    [
        ("developer user developer", "system user system"),
        ("system developer user", "system user"),
    ],
)
def test_a_developer_message_goes_as_system(roles, sent):
    items = [{"role": role, "content": f"<{n}>"} for n, role in enumerate(roles.split())]
    messages = chat.encode(ModelRequest({"input": items}))["messages"]

    assert [message["role"] for message in messages] == sent.split()
    assert "".join(message["content"] for message in messages).replace("\n", "") == "<0><1><2>"


def test_a_call_without_an_id_or_with_parsed_arguments_is_made_whole():
    reply = says(None, tool_calls=[{"function": {"name": "f", "arguments": {"a": 1}}}])

    assert chat.decode(reply, "4").items == (
        {"type": "function_call", "call_id": "call_4_0", "name": "f", "arguments": '{"a": 1}'},
    )


def test_request_fields_take_their_chat_names():
    request = {
        "instructions": "Be brief.",
        "input": [
            {"role": "developer", "content": "Be kind."},
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
        ],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "truncation": "disabled",
        "include": [],
    }

    assert chat.encode(ModelRequest(request)) == {
        "messages": [
            {"role": "system", "content": "Be brief.\n\nBe kind."},
            {"role": "user", "content": [{"type": "text", "text": "hi"}]},
        ],
        "reasoning_effort": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}},
    }


@pytest.mark.parametrize(
    "request_",
    [
        {"previous_response_id": "r"},
        {"input": [{"type": "mcp_call"}]},
        {"tools": [{"type": "web_search"}]},
    ],
)
def test_what_chat_cannot_carry_is_refused_with_the_cure(request_):
    with pytest.raises(ValueError, match="set model.api to responses"):
        chat.encode(ModelRequest(request_))
