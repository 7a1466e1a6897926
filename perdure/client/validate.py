"""From a recipe and its tasks to a draft. Everything is checked before anything is stored."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from perdure.agents import prompts
from perdure.core import keys
from perdure.core.errors import BadInput
from perdure.core.types import Json
from perdure.environments.backend import EnvironmentBackend
from perdure.environments.catalog import Code, load
from perdure.environments.environment import Environment
from perdure.environments.python_backend import PythonBackend
from perdure.integrations.harbor.dataset import Tasks
from perdure.integrations.harbor.task import HARBOR
from perdure.integrations.nemo_gym.backend import GymBackend
from perdure.integrations.nemo_gym.routing import GYM, urls
from perdure.integrations.nemo_gym.server import GymServers
from perdure.integrations.osworld.dataset import DesktopTasks
from perdure.integrations.osworld.options import DESKTOP
from perdure.journal.plan import Origin, Prompt
from perdure.journal.snapshot import Snapshot
from perdure.models.request import APIS
from perdure.recipe import secrets
from perdure.recipe.dataset import TaskSource, read_rows
from perdure.recipe.rows import flat_row, params_of, prompt_of
from perdure.recipe.sandboxes import Pool
from perdure.recipe.schema import Recipe


@dataclass(frozen=True)
class Draft:
    recipe: Recipe
    code: Code
    snapshot: Snapshot | None
    """None keeps the tasks and the prompt that the run already has."""
    prompt: Prompt | None = None
    needs: dict[str, Pool] | None = None
    """The sandbox pools that its tasks use, each under a task's name."""
    origin: Origin | None = None


@contextmanager
def drafted(recipe: Recipe, tasks: TaskSource | None) -> Iterator[Draft]:
    code, resources = _checked(recipe)
    prompt = prompts.load(recipe.agent)
    if (source := recipe.dataset if tasks is None else tasks) is None:
        raise BadInput("There are no tasks. Give the recipe a `dataset`, or pass --dataset.")
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with closing(Snapshot()) as snapshot:
        rows: Iterable[tuple[str, Any]] = read_rows(source)
        check = partial(_row, recipe, resources, keys.finder())
        if folders := _own_tasks(recipe, path or recipe.dataset):
            rows, check = folders.rows() if path else rows, partial(_task, folders, check, snapshot)
        snapshot.fill(islice(rows, recipe.limit), check)
        if not snapshot.tasks:
            name = f" {path}" if path else ""
            raise BadInput(f"The dataset{name} has no rows. Write one JSON object a line.")
        yield Draft(recipe, code, snapshot, prompt, folders.needs if folders else None)


def check_environment(recipe: Recipe) -> Code:
    return _checked(recipe)[0]


def row_checker(recipe: Recipe) -> Callable[[Any], Json]:
    """It gives a row in its flat form, or raises ValueError, naming the field."""
    resources, folders = _checked(recipe)[1], _own_tasks(recipe, recipe.dataset)
    if folders:
        folders.rows()
        prompts.load(recipe.agent)

    def check(given: Any) -> Json:
        row = _row(recipe, resources, keys.found_in, given)
        if folders:
            folders.named(row)
        return row

    return check


def _own_tasks(recipe: Recipe, dataset: str | None) -> Tasks | DesktopTasks | None:
    """For the environments whose tasks are not plain rows."""
    kinds: dict[str, type[Tasks | DesktopTasks]] = {HARBOR: Tasks, DESKTOP: DesktopTasks}
    return kinds[kind](recipe, dataset) if (kind := recipe.environment.type) in kinds else None


def _checked(recipe: Recipe) -> tuple[Code, EnvironmentBackend | None]:
    """A Harbor task or a desktop has no resources until it has a run."""
    secrets.watch(recipe)
    code, spec = load(recipe.environment.type), recipe.environment
    if spec.type != GYM and urls(spec):
        raise BadInput(
            f"The environment has a URL, but its type is {code.name}, which runs in the worker. "
            "Set environment.type to gym, or remove the URL."
        )
    if code.kind is None and spec.fields:
        raise BadInput("environment.fields is for a Python class. Remove it.")
    if spec.reward_key and spec.type != HARBOR:
        raise BadInput("environment.reward_key is for task folders. Remove it.")
    if (spec.type == DESKTOP) != (recipe.agent.type == "computer-use"):
        raise BadInput(
            "The environment desktop and the agent computer-use need each other. "
            "Set both, or start from the recipe osworld."
        )
    if spec.type in (HARBOR, DESKTOP):
        if recipe.limits.command >= recipe.limits.tool:
            raise BadInput("limits.command is not under limits.tool. Raise limits.tool.")
        return code, None
    agent = recipe.agent
    if agent.in_sandbox:
        raise BadInput(
            f"The environment {code.name} has no sandbox for agent.command to run in. "
            "To run it on the worker's own machine, unconfined, set agent.host to true."
        )
    if agent.type in ("mini-swe", "oracle") or recipe.tasks or agent.sandbox_provider:
        what = "agent.sandbox_provider" if agent.sandbox_provider else f"The agent {agent.type}"
        what = "--task" if recipe.tasks else what
        raise BadInput(f"{what} is for task folders. Use the recipe harbor, or leave it out.")
    if code.kind is None:
        if not urls(spec):
            raise BadInput(
                "This recipe needs a NeMo Gym resources server. Give its URL with "
                "--environment-url, or as environment.url or environment.routes in the recipe."
            )
        return code, GymBackend(spec, GymServers())
    resources = PythonBackend(code.kind, spec.fields)
    if code.kind.verify is Environment.verify and not recipe.skip_verification:
        raise BadInput(
            f"{code.kind.__name__} has no verify(self, task, response). "
            "Write one that returns the reward, or pass --skip-verification."
        )
    return code, resources


def _row(
    recipe: Recipe,
    resources: EnvironmentBackend | None,
    keys_in: Callable[[Json], list[str]],
    given: Any,
) -> Json:
    row = flat_row(given, needs_prompt=bool(resources and not resources.may_prompt))
    # To cut it out would change the task, and so the score.
    if names := keys_in(row):
        raise ValueError(
            f"it holds the value of {names[0]}, and no key is stored or sent to a model. "
            "Take it out of the row, or unset the variable if it is no secret"
        )
    if resources:
        resources.check_row(row)
    APIS[recipe.model.api].encode(params_of(row) | {"input": prompt_of(row)}, None)
    return row


def _task(
    folders: Tasks | DesktopTasks, check: Callable[[Any], Json], snapshot: Snapshot, given: Any
) -> Json:
    return folders.whole(check(given), snapshot.keep)
