"""The processes: both kinds of worker, and the embedded Temporal server."""
