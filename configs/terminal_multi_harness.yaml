# The next action of a terminal agent. Start the server with the config of the rows' harness.
extends: one_call.yaml
