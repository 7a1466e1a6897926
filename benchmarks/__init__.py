"""Measurements. Run one from the project's root: .venv/bin/python -m benchmarks.NAME"""
