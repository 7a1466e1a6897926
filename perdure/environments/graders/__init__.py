"""Environments that grade one reply, and take the rows of NeMo Gym's servers for the same job."""
