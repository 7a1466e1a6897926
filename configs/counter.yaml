# Add to a counter with tools. It also takes NeMo Gym's example_session_state_mgmt rows as they are.
dataset: counter.jsonl
environment: {type: counter}
agent: {type: simple, max_turns: 8}
