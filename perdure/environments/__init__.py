"""Environments: the state that tools change and a verifier scores."""
