# One call against the row's expected_action, as Gym's argument comparison server grades it.
dataset: expected_call.jsonl
environment: {type: expected_call, tools: false}
agent: {type: simple, execute_tools: false}
