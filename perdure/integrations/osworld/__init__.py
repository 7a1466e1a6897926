"""Desktops that speak OSWorld's protocol, and OSWorld's tasks."""
