# The next tool call of a coding agent, against the expected one.
extends: one_call.yaml
