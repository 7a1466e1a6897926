# The next action of a conversation, against the expected one. expected_call needs no server.
extends: one_call.yaml
