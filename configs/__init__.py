"""Shipped recipes and their small datasets."""
