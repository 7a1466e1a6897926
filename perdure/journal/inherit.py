"""The records that a fork or a second grading takes over from another episode."""

from perdure.core.types import EpisodeId, Json, Value
from perdure.journal.delta import diff, patched
from perdure.journal.envelope import unseal
from perdure.journal.episode import Episode
from perdure.journal.journal import Journal
from perdure.journal.plan import Row
from perdure.journal.record import AGENT_STEPS, Record

_OF_ITS_RUN = {
    "retries",
    "crashes",
    "failure",
    "left_open",
    "rebuilt",
    "restarted",
    "host",
    "agent_hosts",
    "trouble",
}


class Kept(Value):
    records: tuple[Record, ...]


def since_restart(records: list[Record]) -> list[Record]:
    """From the seed that the episode's transcript begins with."""
    seeds = [n for n, r in enumerate(records) if r.step == "seed" and r.tools is not None]
    return records[seeds[-1] :] if seeds else []


def moves(records: list[Record]) -> list[Record]:
    """The seed and the agent's turn, as if nothing had ever gone wrong."""
    kept: list[Record] = []
    state: Json = {}
    kept_state = state
    for record in since_restart(records):
        state = patched(state, record.environment)
        if record.branch:
            # Its hint stays.
            kept += [Record(step="open_agent", items=record.items)] * bool(record.items)
        elif not kept or (record.step in ("open_agent", *AGENT_STEPS) and not record.lost):
            fields = {k: v for k, v in record if k not in _OF_ITS_RUN}
            kept.append(Record(**fields | {"environment": diff(kept_state, state)}))
            kept_state = state
    return kept


def folded(id: EpisodeId, records: list[Record]) -> Episode:
    episode = Episode(id)
    for record in records:
        episode = episode.after(record, "", 0)
    return episode


async def inherit(journal: Journal, row: Row, episode: Episode) -> Episode:
    """Any number of callers write the same records, so it does not matter whose stand."""
    if row.kept and not episode.branch:
        data = await journal.files(episode.id.run).get(row.kept)
        records = unseal(data, Kept, f"The file {row.kept}")[0].records
        while episode.position < len(records):
            episode = await journal.append(episode, records[episode.position])
    return episode
