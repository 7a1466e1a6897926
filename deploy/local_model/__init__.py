"""A small real model on the CPU, behind an OpenAI-compatible URL."""
