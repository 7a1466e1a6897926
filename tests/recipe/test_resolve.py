import pytest
from hypothesis import given
from hypothesis import strategies as st

from perdure.core.errors import BadInput
from perdure.recipe.duration import format_duration, parse_duration
from perdure.recipe.resolve import Setting, resolve

TEXT = (
    "environment: counter\nmodel:\n  name: modèle\n  extra_body: {min_p: 1e-3, day: 2026-01-02}\n"
)


def read(folder, text, *settings):
    (path := folder / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return resolve(path, map(Setting.parse, settings)).check()


def test_the_default_limits():
    limits = resolve({"environment": "counter"}).check().limits

    assert (limits.episode, limits.cleanup, limits.agent) == (21600, 180, None)


def test_paths_are_relative_to_the_file_that_gives_them_and_keys_merge(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/e.py").write_text("import perdure\nclass E(perdure.Environment): ...")
    (tmp_path / "base/b.yaml").write_text(
        "dataset: d.jsonl\nenvironment: e.py:E\nmodel: {name: a, sampling: {top_p: 0.5}}\n"
    )
    recipe = read(
        tmp_path,
        "extends: base/b.yaml\nmodel: {sampling: {temperature: 0}}\nagent:\n",
        "model.name=b",
    )

    assert (recipe.dataset, recipe.environment.type) == (
        f"{tmp_path}/base/d.jsonl",
        f"{tmp_path}/base/e.py:E",
    )
    assert (recipe.model.name, recipe.model.sampling.top_p, recipe.model.sampling.temperature) == (
        "b",
        0.5,
        0,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_any_spelling_reads_like_a_clean_file(tmp_path, encoding, newline):
    model = read(tmp_path, TEXT.rstrip().replace("\n", newline).encode(encoding)).model

    assert (model.name, model.extra_body) == ("modèle", {"min_p": 0.001, "day": "2026-01-02"})


def test_no_break_spaces_in_the_layout_are_spaces(tmp_path):
    recipe = read(tmp_path, "environment:\n\xa0\xa0type:\xa0counter\nmodel:\n  name: a\xa0b")

    assert (recipe.environment.type, recipe.model.name) == ("counter", "a\xa0b")


def test_aliases_and_merges_work(tmp_path):
    text = "environment: counter\nmodel: {sampling: &s {top_p: 0.5}, override: {<<: *s, temperature: 1}}"

    assert read(tmp_path, text).model.override.model_dump(exclude_none=True) == {
        "top_p": 0.5,
        "temperature": 1,
    }


@pytest.mark.parametrize("word", ["no", "NO", "on", "Off", "yes", "y"])
def test_only_true_and_false_are_booleans(tmp_path, word):
    text = f"environment: counter\nmodel: {{extra_body: {{a: {word}, b: [true, False, 0x1F]}}}}"

    assert read(tmp_path, text, f"model.name={word}").model.model_dump(exclude_defaults=True) == {
        "name": word,
        "extra_body": {"a": word, "b": [True, False, 31]},
    }


def test_a_switch_still_takes_yes_and_off(tmp_path):
    recipe = read(tmp_path, "environment: {type: counter, tools: off}\nskip_verification: yes")

    assert (recipe.environment.tools, recipe.skip_verification) == (False, True)


def test_a_programs_words_stay_as_they_are_written(tmp_path):
    text = "environment: counter\nagent: {type: command, command: [chmod, 0644], env: {A: 007}}"
    recipe = read(tmp_path, text, "agent.env.B=+1_0", "repeats=010")

    assert recipe.agent.command == ["chmod", "0644"]
    assert (recipe.agent.env, recipe.repeats) == ({"A": "007", "B": "+1_0"}, 10)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
MISTAKES = {
    "enviroment: counter": "line 1: unknown key 'enviroment'. Did you mean 'environment'",
    "environment: counter\nmax_turns: 3": "line 2: unknown key 'max_turns'. Did you mean 'agent.max_turns'",
    "environment: 3": "line 1: environment holds keys",
    "dataset: d": "environment is missing",
    "environment: counter\nmodel: gpt": "line 2: model holds keys",
    "environment: counter\nmodel: {name: 3.1}": "model.name should be a valid string, not 3.1. Put it in quotes",
    "environment: counter\nrepeats: yes": "line 2: repeats should be a valid integer",
    "environment: counter\nrepeats: true": "line 2: repeats: expected a number",
    "environment: counter\nlimits:\n  agent: 1:30": "line 3: limits.agent: '1:30' is not a length of time",
    "environment: a\nenvironment: b": "line 2: environment is given twice",
    "agent:\n\ttype: simple": "line 2: .*Indent with spaces",
    "extends: r.yaml": "leads back to",
    "extends: countr": "Did you mean 'counter'",
    "": "a recipe holds keys",
    "a: !!python/name:os.system": "line 1: could not determine a constructor",
    "a: &a [*a]": "nests more than 64",
    "[" * 5000: "nests more than 64",
    LAUGHS: "with aliases expanded",
    "#" * 2**21: "over 1 MiB",
    TEXT.encode("cp1252"): "is not UTF-8 text, near .*name: mod",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items(), ids=MISTAKES.values())
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("text", [90, "90", "90s", "1.5m", "1m30s", "90 seconds", "0.025H"])
def test_durations(text):
    assert parse_duration(text) == 90


@pytest.mark.parametrize("text", [0, -1, True, "", "nan", "inf", "5 parsecs", "1h30", "1,5h", [1]])
def test_what_is_no_duration(text):
    with pytest.raises(ValueError, match="Write one like 90"):
        parse_duration(text)


@given(st.integers(1, 10**10).map(lambda n: n / 1000))
def test_a_duration_reads_back_as_it_is_printed(seconds):
    assert parse_duration(format_duration(seconds)) == seconds
