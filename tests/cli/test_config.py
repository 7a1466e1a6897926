import re

from perdure.recipe.resolve import resolve


def test_config_gives_each_values_source_and_is_itself_the_recipe(alone):
    (alone.folder / "r.yaml").write_text(
        "extends: counter\nlimits: {agent: 1234567.5}\nmodel:\n  sampling: {top_p: 0.9}\n"
        "  extra_body: {stop: ['a: b'], 'x y': '7', on: 'no'}\n"
    )
    said = alone.run("config", "r.yaml", "--temperature", 0, "--set", "agent.max_turns=3")

    for line in (
        r"type: counter +# counter.yaml \(shipped\), line 3",
        r"max_turns: 3 +# --set",
        r"top_p: 0.9 +# r.yaml, line 4",
        r"temperature: 0.0 +# --temperature",
        r"episode: 6h +# default",
        r"cleanup: 3m +# default",
    ):
        assert re.search(line, said), said
    (alone.folder / "again.yaml").write_text(said)
    again, first = (resolve(alone.folder / name).check() for name in ("again.yaml", "r.yaml"))
    assert (again.limits, again.model.extra_body) == (first.limits, first.model.extra_body)
