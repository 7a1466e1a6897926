"""NeMo Gym's environment server, so that its collector and trainers can run durable episodes."""
