# One answer against the row's expected_answer, as Gym's mcqa server grades it.
dataset: multiple_choice.jsonl
environment: {type: multiple_choice, tools: false}
agent: {type: simple, execute_tools: false}
