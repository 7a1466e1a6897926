"""A run's Harbor tasks, each checked against the recipe before anything starts."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure.agents.agent import agent_of
from perdure.core.errors import BadInput, suggest
from perdure.core.types import Json
from perdure.integrations.harbor import folders
from perdure.integrations.harbor.briefing import servers_of
from perdure.integrations.harbor.strict import fill_env
from perdure.integrations.harbor.task import HARBOR, Task
from perdure.recipe.dataset import DatasetFormat
from perdure.sandboxes import pools


class HarborTasks(DatasetFormat):
    """A row only names a task in the recipe's dataset, so no row can choose what is built."""

    selects_tasks = True

    @cached_property
    def _folders(self) -> dict[str, Path]:
        if not self.path:
            raise BadInput("There are no tasks. Pass --dataset, with a task's folder or many.")
        return folders.find(self.path, self.recipe.tasks)

    def rows(self, path: Path) -> list[tuple[str, Json]]:
        return [(f"Task {folder}", {"task_name": name}) for name, folder in self._folders.items()]

    def row_check(self) -> Callable[[Json], object] | None:
        return self.named if self._folders else None

    def named(self, row: Any) -> Path:
        """Give the folder of the task that the row names, or raise ValueError."""
        name = row.get("task_name") if isinstance(row, dict) else None
        if not isinstance(name, str) or name not in self._folders:
            hint = suggest(str(name), self._folders).removesuffix(".")
            raise ValueError(f"task_name should name a task in {self.path}. {hint}")
        return self._folders[name]

    def complete(self, row: Any, keep: Callable[[bytes], str]) -> Json:
        """Give the row with its task's content added, or raise ValueError."""
        folder = self.named(row)
        try:
            fields = folders.row_of(folder, keep)
        except OSError as error:
            raise ValueError(f"it cannot be read: {error}") from None
        self._check(Task.model_validate(fields[HARBOR]), folder)
        return dict(row) | fields

    def _check(self, task: Task, folder: Path) -> None:
        recipe, config = self.recipe, task.config
        # Only a worker has the values.
        lookup = dict.fromkeys(recipe.environment.pass_env, "1").get
        if "tests" not in task.parts and (config.verifier.separate or not recipe.skip_verification):
            raise ValueError("tests/test.sh is missing. Add it")
        wanted = task.sandboxes(lookup)
        servers_of(config.environment, lookup)
        if not recipe.skip_verification:
            fill_env(config.verifier.env, lookup)
            if not (wanted.tests_in_image or (folder / "tests/test.sh").is_file()):
                raise ValueError("tests/test.sh is missing. Add it")
        if recipe.agent.type == "oracle":
            fill_env(config.solution.env, lookup)
            if not (folder / "solution/solve.sh").is_file():
                raise ValueError("solution/solve.sh is missing, and the oracle runs it. Add it")
        pool = pools.pool_for(recipe.sandboxes, wanted.gpus)
        for spec in filter(None, (wanted.agent, wanted.verifier)):
            pools.check(pool, spec)
        agent_of(recipe).check_sandbox(pool, wanted.agent)
        if pool not in self.pools.values():
            self.pools[f"The task {folder.name}"] = pool
