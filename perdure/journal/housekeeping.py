"""Listing the runs in a journal, and deleting one. No run refers to another's objects."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from perdure.core.errors import BadInput, PerdureError
from perdure.core.types import check_run_id
from perdure.journal.envelope import NewerFormat
from perdure.journal.journal import DELETED, Journal
from perdure.journal.run import RunState
from perdure.journal.store import ManagedStore


class Stored(NamedTuple):
    run: str
    size: int
    state: RunState | PerdureError
    """This is the run's state, or the error that keeps it from being read."""


async def stored_runs(store: ManagedStore) -> AsyncIterator[Stored]:
    for name in sorted(await store.folders()):
        if stored := await _stored(store, name):
            yield stored


async def delete_run(store: ManagedStore, run: str) -> int:
    """Delete the run, and give the number of bytes that this freed."""
    if not (stored := await _stored(store, check_run_id(run))):
        raise BadInput(f"The journal at {store.url} has no run {run!r}. See `perdure runs`.")
    if isinstance(state := stored.state, NewerFormat):
        raise state
    # A shared run's dispatcher is there even while no episode is.
    if (
        isinstance(state, RunState)
        and not state.over
        and (state.running or not state.plan.queues.private)
    ):
        raise BadInput(
            f"Run {run} is not over, and its episodes may hold sandboxes. First use "
            "`perdure cancel` on its output folder. If it has none, `perdure attach` makes one."
        )
    # Temporal may remember its workflows, which a new run with this id would take for its own.
    await store.create(f"{DELETED}/{run}", b"")
    await store.delete(f"{run}/plans")
    await store.delete(run)
    return stored.size


async def _stored(store: ManagedStore, name: str) -> Stored | None:
    """Describe the run in a folder. Give None if the folder is not Perdure's, or is empty."""
    evidence = [await store.get(key) for key in (f"{name}/plans/000000", f"{DELETED}/{name}")]
    if evidence == [None, None] or not (size := await store.size(name)):
        return None
    try:
        return Stored(name, size, await Journal(store).run(name))
    except PerdureError as why:
        return Stored(name, size, why)
