import sys
from types import ModuleType

import pytest

from perdure.core.errors import BadInput
from perdure.core.types import EpisodeId, Response, Task
from perdure.environments.backend import Session
from perdure.environments.catalog import Catalog, load
from perdure.recipe.schema import EnvironmentSpec

CODE = "import perdure\nclass Mine(perdure.Environment):\n def verify(self, t, r): return {}\n"


async def reward(catalog, name):
    catalog.add(code := load(name))
    resources = catalog.plain(EnvironmentSpec(type=name), code.digest)
    session = Session(EpisodeId("run", 0, 0), 0, Task({}), (), {}, None)
    return (await resources.verify(session, Response({}))).reward, code.digest


async def test_a_class_defined_again_in_a_notebook_is_new_code(monkeypatch):
    catalog, cell, seen = Catalog(), ModuleType("notebook"), []
    monkeypatch.setitem(sys.modules, "notebook", cell)
    for value in (0.25, 0.75):
        exec(CODE.format(value), vars(cell))
        seen.append(await reward(catalog, "notebook:Mine"))

    assert [value for value, _ in seen] == [0.25, 0.75]
    assert seen[0][1] != seen[1][1]


async def test_an_edited_file_is_loaded_again_and_a_class_may_have_an_alias(tmp_path):
    catalog = Catalog()
    for value in (1, 2):
        (tmp_path / "env.py").write_text(CODE.format(value) + "Alias = Mine")
        assert (await reward(catalog, f"{tmp_path}/env.py:Alias"))[0] == value


def test_one_project_never_gets_anothers_helper(tmp_path):
    for project in "ab":
        (tmp_path / project).mkdir()
        (tmp_path / project / "grading_rules.py").write_text(f"NAME = {project!r}")
        (tmp_path / project / "env.py").write_text("import grading_rules\n" + CODE.format(1))
    load(f"{tmp_path}/a/env.py:Mine")

    with pytest.raises(BadInput, match="b/grading_rules.py cannot be imported beside .*a/grading"):
        load(f"{tmp_path}/b/env.py:Mine")
