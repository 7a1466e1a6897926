"""NeMo Gym's resources servers as environments."""
