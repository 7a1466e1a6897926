"""The Prometheus metrics. They have their own registry, so a host program's is left alone."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

_SECONDS = (0.002, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600)
_counter = partial(Counter, namespace="perdure", registry=REGISTRY)
_gauge = partial(Gauge, namespace="perdure", registry=REGISTRY)
_seconds = partial(Histogram, namespace="perdure", registry=REGISTRY, buckets=_SECONDS)

EPISODES = _counter("episodes", "Episodes that have ended.", ["outcome", "termination"])
STEP_TIME = _seconds("step_seconds", "A step's own work, without queueing.", ["step"])
RETRIES = _counter("step_retries", "Earlier attempts at the steps that were recorded.", ["step"])
FAULTS = _counter("step_faults", "Attempts that ended in a fault or a wait.", ["step", "kind"])
TOKENS = _counter("tokens", "Tokens of recorded model calls.", ["queue", "kind"])
SLOTS = _gauge("slots", "Steps that this worker takes at once.", ["queue"])
SLOTS_IN_USE = _gauge("slots_in_use", "Steps that this worker is running.", ["queue"])
QUEUE_WAIT = _seconds("queue_wait_seconds", "From scheduling an attempt to its start.", ["queue"])
JOURNAL_WRITE = _seconds("journal_write_seconds", "Writing and syncing a step's record.")
SERVER_UP = _gauge("model_server_up", "Whether this worker's model server answers.", ["queue"])


def offer_slots(queue: str, slots: int) -> None:
    SLOTS.labels(queue).set(slots)
    SLOTS_IN_USE.labels(queue)  # An idle worker has a series too.
