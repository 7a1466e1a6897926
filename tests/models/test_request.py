import itertools
import json

import pytest

from perdure.models.request import body_for
from perdure.recipe.schema import ModelSpec

FIELDS = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}


@pytest.mark.parametrize(("field", "on_wire"), FIELDS.items())
def test_each_field_comes_from_the_flag_else_the_row_else_the_recipe(field, on_wire):
    for flag, row, recipe in itertools.product([None, 0, 1], repeat=3):
        others = {name: 1 for name in FIELDS if name != field}
        model = ModelSpec(override={field: flag}, sampling={field: recipe})
        body = body_for(model, {"input": [], field: row, **others}, None)

        expected = next(({on_wire: v} for v in (flag, row, recipe) if v is not None), {})
        assert body == {"messages": [], **{FIELDS[name]: 1 for name in others}, **expected}


def test_extra_body_follows_the_same_order():
    model = ModelSpec(
        sampling={"temperature": 0.1}, extra_body={"top_k": 1, "min_p": 0.5, "max_tokens": 7}
    )
    metadata = {"extra_body": json.dumps({"top_k": 2, "temperature": 0.2, "stream": True})}

    assert body_for(model, {"input": [], "metadata": metadata, "max_output_tokens": 8}, None) == {
        "messages": [],
        "top_k": 2,
        "min_p": 0.5,
        "temperature": 0.2,
        "max_tokens": 8,
    }


def test_a_flag_reaches_a_server_that_wants_max_completion_tokens():
    model = ModelSpec(extra_body={"max_completion_tokens": 7}, override={"max_output_tokens": 3})

    assert body_for(model, {"input": []}, None) == {"messages": [], "max_completion_tokens": 3}
