# A tool call on an image in the row. The model writes it as text, so its server must not parse it.
extends: one_call.yaml
