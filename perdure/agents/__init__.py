"""Agents: what to ask the model, and what its replies mean."""
