"""The gateway: the server that an external agent calls for its model and its tools."""
