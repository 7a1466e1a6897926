"""Going on with an episode whose last records are gone, as after a power cut or a restore."""

from perdure.agents.agent import has_finished
from perdure.core.errors import DamagedJournal, Exhausted, Fault, FaultKind
from perdure.core.log import log
from perdure.environments import recovery
from perdure.journal.episode import EpisodeState
from perdure.journal.journal import Journal
from perdure.journal.lifecycle import next_step
from perdure.journal.plan import Plan

_NEED_NO_STATE = ("seed", "close_resources", "outcome")


async def go_on_from_records(journal: Journal, plan: Plan, episode: EpisodeState) -> EpisodeState:
    """The episode, ready for a new workflow. Raises DamagedJournal if it cannot go on."""
    id, position = episode.id, episode.position
    folder = f"{id.run}/episodes/{id.task}.{id.repeat}"
    await journal.check_no_gap(episode)
    log.warning("the journal has lost this episode's last records; going on", episode=id)
    if (due := next_step(episode)) is None or due in _NEED_NO_STATE:
        return episode
    # The lost steps may have changed the environment, or closed it.
    fault = Fault(
        FaultKind.SESSION_LOST, f"The journal has lost the records from {folder}/{position:06} on."
    )
    try:
        finished = has_finished(plan, episode)
        loss = recovery.loss_of(plan, episode, due, fault, sent=True, finished=finished)
    except Exhausted as forbidden:
        raise DamagedJournal(f"{forbidden} Restore them from a backup.") from None
    return await journal.append(episode, loss)
