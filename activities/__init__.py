"""The steps: each reads the journal, does one thing and records it."""
