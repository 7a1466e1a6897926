"""The built-in graders. tests/interop holds them to Gym's own servers."""

import json

import pytest

import perdure
from perdure.environments.graders.expected_call import ExpectedCall
from perdure.environments.graders.matching_schema import MatchingSchema
from tests.support.model import calls, says

ANSWERS = {
    "expected_call": [
        calls(("find_train", {"destination": "York", "origin": "Leeds"})),
        calls(("cancel_ticket", {"number": "4821"})),
        says("Goodbye."),
    ],
    "matching_schema": [
        says('{"name": "Nile", "length_km": 6650}'),
        says("name: Mars\nmoons: 2"),
        says("name,density\niron,7.9\n"),
    ],
    "multiple_choice": [
        says("\\boxed{A}? No, \\boxed{\\text{B}}"),
        says("C"),
        says("\\boxed{A: Six}"),
    ],
}


@pytest.mark.parametrize("name", ANSWERS)
async def test_each_shipped_recipe_grades_its_own_rows(client, model, name):
    replies = iter(ANSWERS[name])
    model.script = lambda _: next(replies)
    run = await client.run({"extends": name, "concurrency": 1})

    assert [outcome.reward async for outcome in run] == [1, 0, 1]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("expected_call", {}, "expected_action: Field required"),
        (
            "expected_call",
            {"expected_action": {"type": "function_call", "name": "f", "arguments": "{"}},
            "arguments: Invalid JSON",
        ),
        (
            "matching_schema",
            {"schema_str": "{}", "schema_type": "ini"},
            "schema_type: Input should be",
        ),
        (
            "multiple_choice",
            {"expected_answer": "A", "template_metadata": {"output_regex": "("}},
            "output_regex",
        ),
    ],
)
async def test_a_row_that_cannot_be_graded_is_refused_before_the_run(client, name, fields, message):
    with pytest.raises(perdure.BadInput, match=f"Task 0: .*{message}"):
        await client.run(name, [{"responses_create_params": {"input": "?"}} | fields])


def said(text):
    return perdure.Response({"output": [{"type": "message", "content": [{"text": text}]}]})


@pytest.mark.parametrize("schema", ["{", '{"type": "text"}', '{"$ref": "elsewhere.json"}'])
def test_a_broken_schema_is_not_held_against_the_model(schema):
    verdict = MatchingSchema().verify(perdure.Task({"schema_str": schema}), said("{}"))

    assert (verdict.mask_sample, verdict.info["error_type"]) == (True, "schema_error")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("json", "[" * 100_000),
        ("json", "[NaN]"),
        (
            "yaml",
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)),
        ),
        ("xml", '<!DOCTYPE a [<!ENTITY e "x">]><a>&e;</a>'),
    ],
    ids=["deep", "nan", "aliases", "entities"],
)
def test_a_reply_that_would_explode_scores_0(kind, text):
    row = perdure.Task(
        {"schema_str": '{"type": "array", "items": {"multipleOf": 0.1}}', "schema_type": kind}
    )
    verdict = MatchingSchema().verify(row, said(text))

    assert (verdict.reward, verdict.mask_sample) == (0, False)


def test_a_call_that_fits_two_expectations_leaves_one_to_another_call():
    def call(text):
        return {
            "type": "function_call",
            "call_id": "c",
            "name": "f",
            "arguments": json.dumps([text]),
        }

    def reward(*made):
        batch = {"type": "function_call_batch", "calls": [call("red fox"), call("blue whale")]}
        response = perdure.Response({"output": list(map(call, made))})
        return ExpectedCall().verify(perdure.Task({"expected_action": batch}), response)

    assert (reward("red whale", "red fox"), reward("red whale")) == (1, 0)
