import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.errors import BadInput
from perdure.recipe.json_rows import read_rows
from tests.support.values import json_values

LAYOUTS = [
    lambda rows, dump: "".join(dump(row) + "\n" for row in rows),
    lambda rows, dump: "\n \n".join(dump(row) for row in rows),
    lambda rows, dump: dump(rows),
    lambda rows, dump: dump(rows, indent=1) + "\n",
]


@given(
    rows=st.lists(st.dictionaries(st.text(), json_values, max_size=3), min_size=1, max_size=4),
    layout=st.sampled_from(LAYOUTS),
    escaped=st.booleans(),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    zipped=st.booleans(),
)
def test_any_spelling_reads_like_a_clean_file(
    tmp_path_factory, rows, layout, escaped, newline, encoding, zipped
):
    text = layout(rows, lambda value, **how: json.dumps(value, ensure_ascii=escaped, **how))
    data = text.replace("\n", newline).encode(encoding)
    path = tmp_path_factory.getbasetemp() / "rows"
    path.write_bytes(gzip.compress(data) if zipped else data)

    assert [row for _, row in read_rows(path)] == rows


MISTAKES = {
    "line 3: this row is not valid JSON .Expecting value, at character 7": b'{}\n\n{"a": oops}\n{}',
    "line 2: this row is not valid JSON .Expecting .,. delimiter": b'{}\n{"a": 1\n{}\n',
    "line 2: this row is not valid JSON .Unterminated": b'{}\n{"a": "cut',
    "line 1: .* It begins: prompt,answer": b"prompt,answer\n1,2\n",
    "is not UTF-8 text, near .*caf": b'{}\n{"a": "caf\xe9"}\n',
    "line 2: this is not valid JSON": b"[{},\n{}",
    "line 1: it nests more than 64": b'{"a":' * 70 + b"1" + b"}" * 70,
    "line 2: it nests more than 64": b"{}\n" + b'{"a":' * 100_000,
    "line 1: it is over 32 MiB": gzip.compress(b'{"a": "' + b"x" * 2**20)
    + gzip.compress(b"x" * 2**20) * 4000,
    "line 1: it opens more than 3,000,000": b'{"a": [' + b"[]," * 4_000_000,
    "line 4: this is not valid JSON .Extra data.*jq -c": b'{\n "a": 1\n}\n{\n "a": 2\n}\n',
    "line 2: this row is not valid JSON .Unexpected UTF-8 BOM": "{}\n\ufeff{}".encode(),
    "row 2: it nests more than 64": b"[{}," + b'{"a":' * 70 + b"1" + b"}" * 70 + b"]",
    "cannot be read": gzip.compress(b"{}\n" * 100)[:-10],
}


@pytest.mark.parametrize(("message", "data"), MISTAKES.items(), ids=MISTAKES)
def test_a_broken_file_is_named_with_its_line(tmp_path, message, data):
    (path := tmp_path / "rows.jsonl").write_bytes(data)

    with pytest.raises(BadInput, match=f"rows.jsonl.*{message}"):
        list(read_rows(path))


def test_one_indented_object_is_one_row(tmp_path):
    (path := tmp_path / "task.json").write_text(json.dumps({"id": 1, "steps": [2]}, indent=2))

    assert list(read_rows(path)) == [(str(path), {"id": 1, "steps": [2]})]


def test_a_task_that_is_not_json_is_named_by_its_number():
    with pytest.raises(BadInput, match="Task 1 cannot be stored as JSON"):
        list(read_rows([{}, {"a": object()}]))
