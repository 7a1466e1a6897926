"""The journal: every finished step, stored once and never changed."""
