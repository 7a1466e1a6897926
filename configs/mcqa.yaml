# Multiple choice. multiple_choice needs no server.
extends: one_call.yaml
