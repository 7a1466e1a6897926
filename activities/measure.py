"""What steps add to the metrics."""

from contextlib import AbstractContextManager

from temporalio import activity

from perdure.activities.host import WORKER_QUEUE
from perdure.activities.progress import progress_of
from perdure.core import telemetry
from perdure.journal.episode import EpisodeState
from perdure.journal.record import Lost, Record, Replied


def occupying_a_slot() -> AbstractContextManager[None]:
    info = activity.info()
    waited = info.started_time - info.current_attempt_scheduled_time
    queue = "perdure-episodes" if info.task_queue == WORKER_QUEUE else info.task_queue
    telemetry.QUEUE_WAIT.labels(queue).observe(max(waited.total_seconds(), 0))
    return telemetry.SLOTS_IN_USE.labels(queue).track_inprogress()


def count_step(record: Record, episode: EpisodeState) -> None:
    telemetry.STEP_TIME.labels(record.step).observe(record.seconds)
    telemetry.RETRIES.labels(record.step).inc(record.retries)
    if isinstance(record, Lost):
        telemetry.FAULTS.labels(record.step, record.fault).inc()
    if (
        isinstance(record, Replied)
        and record.reply
        and (usage := record.reply.details.get("usage"))
    ):
        for kind in ("input", "output"):
            tokens = max(usage.get(f"{kind}_tokens") or 0, 0)
            telemetry.TOKENS.labels(activity.info().task_queue, kind).inc(tokens)
    if record.step == "outcome":
        end = progress_of(episode)
        telemetry.EPISODES.labels(end.outcome, end.ending).inc()
