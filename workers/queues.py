"""The names of the task queues."""

from perdure.journal.plan import Queues


def shared(pool: str = "default") -> Queues:
    return _named("perdure", pool, private=False)


def private(scope: str, pool: str) -> Queues:
    return _named(f"perdure-{scope}", pool, private=True)


def _named(prefix: str, pool: str, *, private: bool) -> Queues:
    # A dispatcher lasts as long as its run, so it must not hold a slot that steps need.
    return Queues(
        episodes=f"{prefix}-episodes",
        dispatch=f"{prefix}-dispatch",
        model=f"{prefix}-model-{pool}",
        private=private,
    )
