"""The outside systems that Perdure runs. The core loads them by name, and imports none."""
