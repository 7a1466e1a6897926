"""What steps add to the metrics."""

from perdure.activities.progress import progress_of
from perdure.core import telemetry
from perdure.core.reply import Reply
from perdure.journal.episode import EpisodeState
from perdure.journal.record import Lost, Record


def count_step(record: Record, episode: EpisodeState) -> None:
    telemetry.STEP_TIME.labels(record.step).observe(record.seconds)
    telemetry.RETRIES.labels(record.step).inc(record.retries)
    if isinstance(record, Lost):
        telemetry.FAULTS.labels(record.step, record.fault).inc()
    if record.step == "outcome":
        end = progress_of(episode)
        telemetry.EPISODES.labels(end.outcome, end.ending).inc()


def count_tokens(queue: str, reply: Reply) -> None:
    if usage := reply.details.get("usage"):
        for kind in ("input", "output"):
            telemetry.TOKENS.labels(queue, kind).inc(max(usage[f"{kind}_tokens"], 0))
