# A Gym server that grades one model call, with its tool calls left unexecuted.
extends: gym.yaml
environment: {tools: false, allowed_agents: [simple]}
agent: {execute_tools: false}
