"""The types, errors and small helpers that every other package uses."""
