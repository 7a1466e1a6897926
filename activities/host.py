"""The task queues for the steps of a session that not every worker can go on with."""

import secrets

WORKER_QUEUE = f"perdure-host-{secrets.token_hex(6)}"
"""This process's own, which ends with it."""
