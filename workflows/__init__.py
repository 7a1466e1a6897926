"""Order, retries and limits. Deterministic: no I/O and no user code."""
