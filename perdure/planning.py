"""From a recipe and its tasks to a stored plan. Everything is checked before anything is stored."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.dataset import TaskSource
from perdure.environments.catalog import Code, load
from perdure.environments.gym.resources import GymResources
from perdure.environments.gym.routing import urls
from perdure.environments.gym.server import GymServers
from perdure.environments.in_process import InProcess
from perdure.environments.python import Environment
from perdure.environments.resources import Resources
from perdure.errors import BadInput
from perdure.gym.rows import flat_row, params_of, prompt_of
from perdure.journal.journal import Journal
from perdure.journal.plan import Plan, Queues
from perdure.journal.run import RunState
from perdure.journal.snapshot import Snapshot
from perdure.journal.store import check_store
from perdure.models.request import APIS
from perdure.recipe.schema import Recipe, flatten
from perdure.text import count, one_line
from perdure.types import Json

_FREE = re.compile(
    r"dataset|concurrency|dispatch|repeats|limit|model\.url"
    r"|environment\.(url|routes\..*|recovery|max_restarts)",
    re.DOTALL,
)
_CODE = "the environment's code"


@dataclass(frozen=True)
class Draft:
    recipe: Recipe
    code: Code
    snapshot: Snapshot | None
    """None keeps the tasks that the run already has."""


@contextmanager
def drafted(recipe: Recipe, tasks: TaskSource | None) -> Iterator[Draft]:
    code, resources = _checked(recipe)
    if (source := recipe.dataset if tasks is None else tasks) is None:
        raise BadInput("There are no tasks. Give the recipe a `dataset`, or pass --dataset.")
    with closing(Snapshot(source, recipe.limit, partial(_row, recipe, resources))) as snapshot:
        yield Draft(recipe, code, snapshot)


def check_environment(recipe: Recipe) -> Code:
    return _checked(recipe)[0]


def row_checker(recipe: Recipe) -> Callable[[Any], Json]:
    """It gives a row in its flat form, or raises ValueError, naming the field."""
    return partial(_row, recipe, _checked(recipe)[1])


def _checked(recipe: Recipe) -> tuple[Code, Resources]:
    code, spec = load(recipe.environment.type), recipe.environment
    if code.kind is None:
        if not urls(spec):
            raise BadInput(
                "This recipe needs a NeMo Gym resources server. Give its URL with "
                "--environment-url, or as environment.url or environment.routes in the recipe."
            )
        if spec.fields:
            raise BadInput("environment.fields is for a Python class. Remove it.")
        return code, GymResources(spec, GymServers())
    if urls(spec):
        raise BadInput(
            f"The environment has a URL, but its type is {code.name}, which runs in the worker. "
            "Set environment.type to gym, or remove the URL."
        )
    resources = InProcess(code.kind, spec.fields)
    if code.kind.verify is Environment.verify and not recipe.skip_verification:
        raise BadInput(
            f"{code.kind.__name__} has no verify(self, task, response). "
            "Write one that returns the reward, or pass --skip-verification."
        )
    return code, resources


def _row(recipe: Recipe, resources: Resources, given: Any) -> Json:
    row = flat_row(given, needs_prompt=not resources.may_prompt)
    resources.check_row(row)
    APIS[recipe.model.api].encode(params_of(row) | {"input": prompt_of(row)}, None)
    return row


def first_plan(run: str, draft: Draft, queues: Queues) -> Plan:
    assert draft.snapshot
    pages, tasks, code = draft.snapshot.refs, draft.snapshot.tasks, draft.code.digest
    return Plan(run=run, recipe=draft.recipe, code=code, pages=pages, tasks=tasks, queues=queues)


async def next_plan(journal: Journal, run: RunState, draft: Draft, *, mending: bool) -> Plan:
    """The run's plan as the draft changes it. Raises BadInput if that mixes two experiments."""
    old = run.plan
    _check_same_recipe(run, draft.recipe, mending)
    if draft.code.digest != old.code and not mending:
        raise code_changed(old)
    amended = amendments(old, draft)
    if draft.recipe.repeats < old.recipe.repeats:
        raise _differs(old, "repeats", old.recipe.repeats, draft.recipe.repeats)
    update: Json = {
        "recipe": draft.recipe,
        "code": draft.code.digest,
        "amended": tuple(dict.fromkeys([*old.amended, *amended])),
    }
    if draft.snapshot:
        await _check_same_tasks(journal, old, draft.snapshot, draft.recipe.limit)
        update |= {"pages": tuple(draft.snapshot.refs), "tasks": draft.snapshot.tasks}
    new = old.model_copy(update=update)
    return old if new == old else new.model_copy(update={"revision": old.revision + 1})


async def store_plan(journal: Journal, plan: Plan, draft: Draft, old: Plan | None) -> bool:
    """False if somebody else stored that revision first."""
    if plan is old:
        return True
    stored = {ref.digest for ref in old.pages} if old else set()
    await check_store(journal.store)
    try:
        # Pages first: a kill in between leaves spare pages, never a plan without its tasks.
        for page, _ in draft.snapshot.pages() if draft.snapshot else ():
            if page.digest not in stored:
                await journal.add_page(plan.run, page)
        return await journal.add_plan(plan)
    except OSError as error:
        raise BadInput(f"The journal at {journal.store.url} cannot be written: {error}") from None


def amendments(old: Plan, draft: Draft) -> list[str]:
    """The changes that only a retry accepts."""
    was, now = old.recipe.limits, draft.recipe.limits
    limits = [f"limits.{key}" for key, limit in was if limit != getattr(now, key)]
    return limits + [_CODE] * (draft.code.digest != old.code)


def _check_same_recipe(run: RunState, recipe: Recipe, mending: bool) -> None:
    was, now = essence(run.plan.recipe), essence(recipe)
    for key in [key for key in was | now if was.get(key) != now.get(key)]:
        before, after = was.get(key), now.get(key)
        raised = key.startswith("limits.") and before and (after is None or after > before)
        # A wrong model name or request field can be mended while there is no sample to mix with.
        unsampled = key.startswith("model.") and key != "model.pool" and run.never_answered
        if not (unsampled or (raised and mending)):
            hint = " `perdure retry` accepts a raised limit." if raised else ""
            hint = (
                " (`perdure retry` raised it.)" if key in run.plan.amended and not raised else hint
            )
            raise _differs(run.plan, key, before, after, hint)


def code_changed(plan: Plan) -> BadInput:
    return BadInput(
        f"The code of {plan.recipe.environment.type} has changed since run {plan.run} began. "
        "Restore it, start a new run elsewhere, or use `perdure retry`, which accepts mended code."
    )


def essence(recipe: Recipe) -> Json:
    """The keys that shape results. Code and tasks are compared by content, so files may move."""
    leaves = flatten(recipe.model_dump())
    leaves["environment.type"] = recipe.environment.type.rpartition(":")[2]
    return {key: value for key, value in leaves.items() if not _FREE.fullmatch(key) and value != {}}


def _differs(old: Plan, key: str, was: Any, now: Any, hint: str = "") -> BadInput:
    was, now = ("unset" if v is None else one_line(json.dumps(v), 80) for v in (was, now))
    return BadInput(
        f"Run {old.run} has {key} {was}, and it is now {now}. "
        f"Restore it, or start a new run elsewhere.{hint}"
    )


async def _check_same_tasks(journal: Journal, old: Plan, new: Snapshot, limit: int | None) -> None:
    cure = "Restore it, or start a new run elsewhere."
    if limit and limit < old.tasks:
        raise _differs(old, "limit", old.recipe.limit, limit)
    moved = (n for n, (a, b) in enumerate(zip(old.pages, new.refs, strict=False)) if a != b)
    if (page := next(moved, None)) is not None:
        tasks = range(old.pages[page].first, old.tasks)
        for task, (row, place) in zip(tasks, new.rows(page), strict=False):
            was = (await journal.row(old, task)).fields
            if was != row.fields:
                before, after = flatten(was), flatten(row.fields)
                key = next(
                    key for key in before | after if before.get(key, ...) != after.get(key, ...)
                )
                raise BadInput(f"{place}: {key} is not as it was when run {old.run} began. {cure}")
    was_cut_by_limit = old.recipe.limit == old.tasks
    if new.tasks < old.tasks or (new.tasks > old.tasks and not was_cut_by_limit):
        raise BadInput(
            f"The dataset had {count(old.tasks, 'row')} when run {old.run} began, "
            f"and now has {new.tasks:,}. {cure}"
        )
