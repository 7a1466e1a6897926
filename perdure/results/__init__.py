"""A run's results: rows, metrics, transcripts and the report. None of it needs Temporal."""
