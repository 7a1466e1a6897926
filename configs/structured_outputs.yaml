# A tool call (the v4 rows) or a text that fits a schema. matching_schema needs no server.
extends: one_call.yaml
