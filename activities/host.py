"""This process's own task queue, for the steps of the sessions that only it can go on with."""

import secrets

THIS_HOST = f"perdure-host-{secrets.token_hex(6)}"
