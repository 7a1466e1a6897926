"""From a draft to a run's stored plan, and which changes a run accepts."""

import json
import re
import secrets
from typing import Any

from perdure.client.validate import Draft
from perdure.core.errors import BadInput
from perdure.core.text import count, one_line
from perdure.core.types import Json
from perdure.journal.journal import Journal
from perdure.journal.plan import Plan, Queues
from perdure.journal.run import RunState
from perdure.journal.snapshot import Snapshot
from perdure.journal.store import check_store
from perdure.recipe.schema import Recipe, flatten
from perdure.recipe.secrets import same_setting

_FREE = re.compile(
    r"dataset|tasks|concurrency|dispatch|repeats|limit|agent\.prompt|limits\.machine"
    r"|model\.(url|stream|key_variable|headers\..*)"
    r"|agent\.(url|gateway|gateway_url)|desktop\.build"
    r"|environment\.(url|routes\..*|recovery|max_restarts|pass_env)"
    r"|sandboxes\.\w+\.(url|sandbox_url|domain|key_variable|expiry)",
    re.DOTALL,
)
_CODE = "the environment's code"


def first_plan(run: str, draft: Draft, queues: Queues) -> Plan:
    assert draft.snapshot
    return Plan(
        run=run,
        recipe=draft.recipe,
        code=draft.code.digest,
        prompt=draft.prompt,
        origin=draft.origin,
        salt=secrets.token_hex(16),
        pages=draft.snapshot.refs,
        tasks=draft.snapshot.tasks,
        queues=queues,
    )


async def next_plan(journal: Journal, run: RunState, draft: Draft, *, amending: bool) -> Plan:
    """The run's plan as the draft changes it. Raises BadInput if that mixes two experiments."""
    old = run.plan
    if draft.origin != old.origin:
        was_from, now_from = (
            origin and origin.model_dump(exclude_defaults=True)
            for origin in (old.origin, draft.origin)
        )
        raise _differs(old, "the origin", was_from, now_from)
    _check_same_recipe(run, draft.recipe, amending)
    if draft.code.digest != old.code and not amending:
        raise code_changed(old)
    if draft.prompt and old.prompt and draft.prompt.digest != old.prompt.digest:
        was, now = (f"{prompt.name} ({prompt.digest})" for prompt in (old.prompt, draft.prompt))
        raise _differs(old, "the prompt", was, now)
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
        if draft.snapshot and not stored.issuperset(ref.digest for ref in plan.pages):
            for data in draft.snapshot.files():
                await journal.files(plan.run).put(data)
            for page, _ in draft.snapshot.pages():
                if page.digest not in stored:
                    await journal.add_page(plan.run, page)
        return await journal.add_plan(plan)
    except OSError as error:
        raise BadInput(f"The journal at {journal.store.url} cannot be written: {error}") from None


def amendments(old: Plan, draft: Draft) -> list[str]:
    """The changes that only a retry accepts."""
    was, now = old.recipe.limits, draft.recipe.limits
    limits = [f"limits.{key}" for key, limit in was if limit != getattr(now, key)]
    limits = [key for key in limits if not _FREE.fullmatch(key)]
    return limits + [_CODE] * (draft.code.digest != old.code)


def _check_same_recipe(run: RunState, recipe: Recipe, amending: bool) -> None:
    was, now = essence(run.plan.recipe), essence(recipe)
    for key in [key for key in was | now if not same_setting(key, was.get(key), now.get(key))]:
        before, after = was.get(key), now.get(key)
        raised = key.startswith("limits.") and before and (after is None or after > before)
        # A wrong model name or request field can be mended while there is no sample to mix with.
        unsampled = key.startswith("model.") and key != "model.pool" and run.never_answered
        # One mean must not mix two of a task's rewards.
        unscored = key == "environment.reward_key" and all(r.failure for r in run.results.values())
        if not (unsampled or (amending and (raised or (unscored and not run.running)))):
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
