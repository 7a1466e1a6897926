"""The server that an agent which owns its loop takes for its model and its tools."""
