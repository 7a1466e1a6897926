"""From a recipe and its tasks to a stored plan. Everything is checked before anything is stored."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from perdure.dataset import TaskSource
from perdure.environments.catalog import Code, load
from perdure.environments.in_process import InProcess
from perdure.environments.python import Environment
from perdure.errors import BadInput
from perdure.gym.rows import flat_row, params_of, prompt_of
from perdure.journal.journal import Journal
from perdure.journal.plan import Plan, Queues
from perdure.journal.snapshot import Snapshot
from perdure.models.request import body_for
from perdure.recipe.schema import Recipe, flatten
from perdure.text import count, one_line
from perdure.types import Json

_FREE = ("dataset", "model.url", "concurrency", "repeats", "limit")
_CODE = "the environment's code"


@dataclass(frozen=True)
class Draft:
    recipe: Recipe
    code: Code
    snapshot: Snapshot | None
    """None keeps the tasks that the run already has."""


@contextmanager
def drafted(recipe: Recipe, tasks: TaskSource | None) -> Iterator[Draft]:
    code = check_environment(recipe)
    if (source := recipe.dataset if tasks is None else tasks) is None:
        raise BadInput("There are no tasks. Give the recipe a `dataset`, or pass --dataset.")
    needs_prompt = not InProcess(code.kind, recipe.environment.fields).may_prompt
    with closing(Snapshot(source, recipe.limit, partial(_row, recipe, needs_prompt))) as snapshot:
        yield Draft(recipe, code, snapshot)


def check_environment(recipe: Recipe) -> Code:
    code = load(recipe.environment.type)
    InProcess(code.kind, recipe.environment.fields)
    if code.kind.verify is Environment.verify and not recipe.skip_verification:
        raise BadInput(
            f"{code.kind.__name__} has no verify(self, task, response). "
            "Write one that returns the reward, or pass --skip-verification."
        )
    return code


def _row(recipe: Recipe, needs_prompt: bool, given: Any) -> Json:
    row = flat_row(given, needs_prompt=needs_prompt)
    body_for(recipe.model, params_of(row) | {"input": prompt_of(row)}, None)
    return row


def first_plan(run: str, draft: Draft, queues: Queues) -> Plan:
    assert draft.snapshot
    pages, tasks, code = draft.snapshot.refs, draft.snapshot.tasks, draft.code.digest
    return Plan(run=run, recipe=draft.recipe, code=code, pages=pages, tasks=tasks, queues=queues)


async def next_plan(journal: Journal, old: Plan, draft: Draft, *, mending: bool = False) -> Plan:
    """`old` as the draft would change it. Raises BadInput if that would mix two experiments."""
    amended = _amendments(old, draft, mending)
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
    try:
        # Pages first: a kill in between leaves spare pages, never a plan without its tasks.
        for page, _ in draft.snapshot.pages() if draft.snapshot else ():
            if page.digest not in stored:
                await journal.add_page(plan.run, page)
        return await journal.add_plan(plan)
    except OSError as error:
        raise BadInput(f"The journal at {journal.store.url} cannot be written: {error}.") from None


def _amendments(old: Plan, draft: Draft, mending: bool) -> list[str]:
    was, now = _compared(old.recipe), _compared(draft.recipe)
    amended = []
    for key in [key for key in was | now if was.get(key) != now.get(key)]:
        before, after = was.get(key), now.get(key)
        raised = key.startswith("limits.") and before and (after is None or after > before)
        if not (raised and mending):
            hint = " `perdure retry` accepts a raised limit." if raised else ""
            raise _differs(old, key, before, after, hint)
        amended.append(key)
    if draft.code.digest == old.code:
        return amended
    if mending:
        return [*amended, _CODE]
    raise code_changed(old)


def code_changed(plan: Plan) -> BadInput:
    return BadInput(
        f"The code of {plan.recipe.environment.type} has changed since run {plan.run} began. "
        "Restore it, start a new run elsewhere, or use `perdure retry`, which accepts mended code."
    )


def _compared(recipe: Recipe) -> Json:
    """Code and tasks are compared by content, so their files may move."""
    leaves = flatten(recipe.model_dump())
    leaves["environment.type"] = recipe.environment.type.rpartition(":")[2]
    return {key: value for key, value in leaves.items() if key not in _FREE and value != {}}


def _differs(old: Plan, key: str, was: Any, now: Any, hint: str = "") -> BadInput:
    was, now = ("unset" if v is None else one_line(json.dumps(v), 80) for v in (was, now))
    return BadInput(
        f"Run {old.run} began with {key} {was}, and it is now {now}. "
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
