# Twelve counter tasks, from easy to hard, short enough for a small model on a CPU.
extends: counter.yaml
dataset: demo.jsonl
model: {sampling: {temperature: 0}}
concurrency: 4
