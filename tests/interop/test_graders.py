"""The built-in graders against Gym's servers, on seeded variations of right answers."""

import csv
import io
import json
import random

import httpx
import pytest
import xmltodict
import yaml

import perdure
from perdure.environments.catalog import SHIPPED
from perdure.models import chat
from tests.interop.real import examples
from tests.interop.test_parity import VERIFIERS
from tests.support.model import calls, says
from tests.support.schemas import instance

ARGUMENTS = "single_step_tool_use_with_argument_comparison"
REPLIES = 600


def varied(draw, value):
    """Mostly the same, with a change here and there."""
    if draw.random() < 0.04:
        return draw.choice([None, 1, 1.0, True, "", "1", "two words", [], {}])
    match value:
        case dict():
            pairs = [(k, varied(draw, v)) for k, v in value.items() if draw.random() > 0.02]
            return dict(draw.sample(pairs, len(pairs)) + [("extra", 1)] * (draw.random() < 0.03))
        case list():
            return [varied(draw, v) for v in value + value[: draw.random() < 0.1]]
        case str() if draw.random() < 0.3:
            words = value.split() + ["other"] * draw.choice([0, 1, 30])
            return draw.choice(
                [value.upper(), " ".join(draw.sample(words, draw.randint(0, len(words))))]
            )
        case float():
            return value + draw.choice([0, 1e-9, 1e-3])
    return value


def for_expected_call(draw):
    own = {
        "type": "function_call",
        "name": "f",
        "arguments": '{"at": [0.5, 2], "say": "a b c d", "on": true}',
    }
    rows = [
        *examples(ARGUMENTS),
        *examples(ARGUMENTS, "parallel_example"),
        {"expected_action": own},
    ]
    while row := draw.choice(rows):
        action = row["expected_action"]
        wanted = [c for c in action.get("calls", [action]) if "name" in c] or [own] * draw.randint(
            0, 1
        )
        wanted = draw.choice([wanted, wanted, wanted[::-1], wanted[1:], [own, *wanted]])
        made = [(c["name"], json.dumps(varied(draw, json.loads(c["arguments"])))) for c in wanted]
        made = [(name, text[: None if draw.random() > 0.03 else -1]) for name, text in made]
        spoken = draw.choice([says("Hello."), says(""), says(None, reasoning="Hmm.")])
        yield row, calls(*made, content=draw.choice([None, "Here."])) if made else spoken


def written(kind, value):
    if kind == "csv":
        rows = [
            row for row in (value if isinstance(value, list) else [value]) if isinstance(row, dict)
        ]
        table = csv.DictWriter(text := io.StringIO(), [*(rows or [{}])[0]], extrasaction="ignore")
        table.writeheader(), table.writerows(rows)
        return text.getvalue()
    if kind == "xml" and isinstance(value, dict):
        return xmltodict.unparse(value, full_document=False)
    if kind == "toml" and isinstance(value, dict):
        return "".join(f"{k} = {json.dumps(v, separators=(',', '='))}\n" for k, v in value.items())
    return yaml.safe_dump(value) if kind == "yaml" else json.dumps(value)


def for_matching_schema(draw):
    names = "example", "structured_outputs_v3_example", "structured_outputs_v4_example"
    rows = [row for name in names for row in examples("structured_outputs", name)]
    kinds = {
        "n": "integer",
        "x": "number",
        "on": "boolean",
        "s": "string",
        "maybe": ["integer", "null"],
    }
    flat = {"type": "object", "properties": {key: {"type": kind} for key, kind in kinds.items()}}
    tags = {"type": "array", "items": {"type": "integer"}}
    nested = {
        "type": "object",
        "properties": {"n": {"type": "number"}, "s": {"type": "string"}, "tags": tags},
    }
    for kind, schema in [
        ("csv", {"type": "array", "items": flat}),
        ("toml", flat),
        ("yaml", flat),
    ] + 2 * [("xml", {"type": "object", "properties": {"root": nested}})]:
        rows += [{"schema_type": kind, "schema_str": json.dumps(schema)}] * 2
    while row := draw.choice(rows):
        value = instance(json.loads(row["schema_str"]))
        value = draw.choice([value, varied(draw, value), varied(draw, value)])
        if row.get("response_mode") == "tool_call":
            key, name = row["tool_payload_key"], draw.choice([row["tool_name"]] * 9 + ["other"])
            call = name, json.dumps({key: value} if key and draw.random() > 0.1 else value)
            yield row, draw.choice([calls(call)] * 8 + [calls(call, call), says(call[1])])
        else:
            text = written(row["schema_type"], value)
            yield row, says(draw.choice([text] * 8 + [f"```\n{text}\n```", text[:-2], " "]))


def for_multiple_choice(draw):
    rows = [*examples("mcqa"), *examples("mcqa", "example_with_template_metadata")]
    forms = [
        "{0}",
        "{1}",
        "({0})",
        "{0}: {1}",
        "{0}. {1}",
        "\\text{{{0}}}",
        "\\text{{ {1} }}",
        "{0} or A",
        "{2}",
    ]
    frames = ["\\boxed{{{0}}}"] * 4 + [
        "Answer: {0}",
        "answer : {0}\nDone",
        "\\boxed{{{0}",
        "{0}",
        "**{0}**",
    ]
    frames += [
        "Option Selected: {0}",
        "ANSWER IS {0}",
        "Final Choice: {0}",
        "<final_answer>{0}</final_answer>",
    ]
    while row := draw.choice(rows):
        options = {k: v for option in row["options"] for k, v in option.items() if v}
        parts = []
        for letter in draw.choices(
            [row["expected_answer"]] * 20 + [*options], k=draw.randint(1, 2)
        ):
            said = draw.choice(forms).format(letter, options[letter], letter.lower())
            parts.append(draw.choice(frames).format(said))
        mode = draw.choice(["strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon"])
        yield row | {"grading_mode": mode}, says("\n".join(parts))


@pytest.mark.parametrize(
    ("name", "server", "cases"),
    [
        ("expected_call", ARGUMENTS, for_expected_call),
        ("matching_schema", "structured_outputs", for_matching_schema),
        ("multiple_choice", "mcqa", for_multiple_choice),
    ],
)
def test_a_grader_agrees_with_gyms_server(real, name, server, cases):
    gyms, grader, rewards = real.resources(server, **VERIFIERS[server][1]), SHIPPED[name](), []
    asked = {"object": "response", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    with httpx.Client(base_url=gyms.url, trust_env=False, timeout=60) as http:
        for _, (row, completion) in zip(range(REPLIES), cases(random.Random(5)), strict=False):
            items, reply = chat.decode(completion, "1")
            response = reply.details | asked | {"output": list(items)}
            body = row | {"responses_create_params": {"input": []}, "response": response}
            theirs = http.post("/verify", json=body).raise_for_status().json()
            ours = grader.verify(perdure.Task(row), perdure.Response(response))

            assert getattr(ours, "reward", ours) == theirs["reward"], (
                items,
                ours,
                row.get("grading_mode"),
            )
            assert getattr(ours, "info", {}).get("extracted_answer") == theirs.get(
                "extracted_answer"
            ), items
            rewards.append(theirs["reward"])
    gyms.kill()

    assert 0.15 * REPLIES < sum(rewards) < 0.85 * REPLIES
