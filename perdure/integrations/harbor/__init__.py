"""Tasks in Harbor's format, which is Terminal-Bench's."""
