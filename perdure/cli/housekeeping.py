"""perdure runs, and perdure delete."""

import asyncio

from rich.filesize import decimal

from perdure.cli.terminal import say
from perdure.core.errors import PerdureError
from perdure.core.text import count, one_line
from perdure.journal.housekeeping import Stored, delete_run, stored_runs
from perdure.journal.store import open_store
from perdure.workers.location import Location


def show() -> None:
    asyncio.run(_show())


async def _show() -> None:
    store, sizes = open_store(Location.find().store), []
    async for stored in stored_runs(store):
        say(f"{stored.run:<14} {decimal(stored.size):>10}  {_about(stored)}")
        sizes.append(stored.size)
    say(f"{count(len(sizes), 'run')}, {decimal(sum(sizes))}, in {store.url}")


def _about(stored: Stored) -> str:
    if isinstance(state := stored.state, PerdureError):
        return f"cannot be read. {one_line(str(state), 300)}"
    plan = state.plan
    about = f"{len(state.results):,} of {count(plan.episodes, 'episode')} ended"
    about += f", {one_line(plan.recipe.environment.type.rpartition(':')[2], 40)}"
    if origin := plan.origin:
        about += f", {'rescore' if origin.turn is None else 'fork'} of {origin.parent}"
    return about


def delete(run: str) -> None:
    freed = asyncio.run(delete_run(open_store(Location.find().store), run))
    say(f"Deleted run {run}, which took {decimal(freed)}. Its output folder is left as it is.")
