dataset: tasks.toml
dataset_format: toml
environment: sqlite
agent: {type: careful, max_turns: 8}
model: {api: ollama, url: "http://127.0.0.1:11434", context: 4096}
