"""Perdure beside NeMo Gym and Inspect, on one scripted model and the same work."""
