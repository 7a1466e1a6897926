"""Forks and rescores: ordinary runs whose episodes begin with another episode's records."""
