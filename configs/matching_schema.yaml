# One reply against the row's schema_str, as Gym's structured_outputs server grades it.
dataset: matching_schema.jsonl
environment: {type: matching_schema, tools: false}
agent: {type: simple, execute_tools: false}
