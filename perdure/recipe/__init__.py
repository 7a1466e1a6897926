"""Recipes: which environment, agent, model and limits a run uses."""
