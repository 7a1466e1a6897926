"""Calling the model: building a request, sending it and reading the reply."""
