"""NeMo Gym's formats: dataset rows in, output files out."""
