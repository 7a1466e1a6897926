"""What talks to the model: building a request, reading a reply, and the wire between."""
