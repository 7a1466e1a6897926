"""One episode on its own: a run of one task, whose caller is its dispatcher."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from perdure.activities.follow import Follower
from perdure.backend import Backend
from perdure.drafting import drafted
from perdure.journal.run import Entry
from perdure.recipe.schema import Recipe
from perdure.types import EpisodeId, Outcome


async def play(
    backend: Backend, recipe: Recipe, task: Mapping[str, Any], run: str, caller: str
) -> Outcome:
    # A caller's episodes share a set of workers, which costs far more to start than one of them.
    needs = caller, recipe.model.url, recipe.model.pool, recipe.concurrency
    scope = hashlib.sha256(repr(needs).encode()).hexdigest()[:12]
    with drafted(recipe, [task]) as draft:
        state = await backend.plan(run, draft, scope=scope)
    while (slot := (0, 0)) not in state.results:
        entry = Entry(started=[slot])
        if slot in state.running:
            where = state.plan, EpisodeId(run, *slot), state.running[slot]
            follower = Follower(await backend.serve(state), backend.journal, *where)
            tools = backend.track_records[
                state.plan.code, recipe.environment.model_dump_json(), recipe.limits
            ]
            which = hash(json.dumps((await backend.journal.row(state.plan, 0)).fields))
            entry = Entry(ended=[await tools.judged(which, follower.result())])
        if not await backend.journal.log(state, entry):
            await backend.journal.refresh(state)
    return await backend.outcome(state.plan, state.results[slot])
