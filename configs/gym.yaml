# Any NeMo Gym resources server. Give --environment-url and --dataset.
environment: {type: gym}
agent: {type: simple}
