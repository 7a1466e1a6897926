"""A run's Harbor tasks, each checked against the recipe before anything starts."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from perdure.core.errors import BadInput, suggest
from perdure.core.types import Json
from perdure.integrations.harbor import folders
from perdure.integrations.harbor.briefing import servers_of
from perdure.integrations.harbor.strict import fill_env
from perdure.integrations.harbor.task import HARBOR, Task
from perdure.recipe.agent import AgentSpec
from perdure.recipe.sandboxes import Pool
from perdure.recipe.schema import Recipe
from perdure.sandboxes import pools
from perdure.sandboxes.spec import SandboxSpec


class Tasks:
    """A row only names a task in the recipe's dataset, so no row can choose what is built."""

    def __init__(self, recipe: Recipe, dataset: str | None) -> None:
        self._recipe, self._dataset = recipe, dataset
        self.needs: dict[str, Pool] = {}
        """Each pool that is used, under the first task to use it."""

    @cached_property
    def _folders(self) -> dict[str, Path]:
        if not self._dataset:
            raise BadInput("There are no tasks. Pass --dataset, with a task's folder or many.")
        return folders.find(self._dataset, self._recipe.tasks)

    def rows(self) -> list[tuple[str, Json]]:
        return [(f"Task {path}", {"task_name": name}) for name, path in self._folders.items()]

    def named(self, row: Any) -> Path:
        """Raises ValueError."""
        name = row.get("task_name") if isinstance(row, dict) else None
        if not isinstance(name, str) or name not in self._folders:
            hint = suggest(str(name), self._folders).removesuffix(".")
            raise ValueError(f"task_name should name a task in {self._dataset}. {hint}")
        return self._folders[name]

    def whole(self, row: Any, keep: Callable[[bytes], str]) -> Json:
        """The row with its task in it. Raises ValueError."""
        folder = self.named(row)
        try:
            fields = folders.row_of(folder, keep)
        except OSError as error:
            raise ValueError(f"it cannot be read: {error}") from None
        self._check(Task.model_validate(fields[HARBOR]), folder)
        return dict(row) | fields

    def _check(self, task: Task, folder: Path) -> None:
        recipe, config = self._recipe, task.config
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
        if recipe.agent.in_sandbox:
            _check_gateway(recipe.agent, pool, wanted.agent)
        if pool not in self.needs.values():
            self.needs[f"The task {folder.name}"] = pool


def _check_gateway(agent: AgentSpec, pool: Pool, sandbox: SandboxSpec) -> None:
    """An agent in the sandbox has to reach its gateway from there."""
    elsewhere = "or run the agent outside it with agent.host"
    if not agent.gateway and pool.provider != "containers":
        raise ValueError(
            f"its sandbox is at {pool.provider}, so the agent needs an address to call. "
            f"Set agent.gateway and agent.gateway_url, {elsewhere}"
        )
    host = urlsplit(agent.gateway_url or f"//{agent.gateway}").hostname
    if agent.gateway and sandbox.network != "public" and host not in sandbox.allowed_hosts:
        raise ValueError(
            f"its network_mode is {sandbox.network}, which keeps the agent from {host}. "
            f"Use containers with no agent.gateway, {elsewhere}"
        )
