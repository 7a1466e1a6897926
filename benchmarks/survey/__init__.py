"""Which of NeMo Gym's resources servers run unchanged."""
