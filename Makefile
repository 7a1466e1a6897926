# `make demo` and `make test` install what they need into .venv.
PYTHON ?= python3
BIN := .venv/bin
# Tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-terminal test test-slow test-interop test-cluster test-sandboxes test-outside test-servers test-osworld soak benchmark survey lint

demo: .venv/$(if $(MODEL_URL),core,demo).stamp
	@$(BIN)/python -m deploy.demo

demo-terminal: .venv/$(if $(MODEL_URL),core,demo).stamp
	@$(BIN)/python -m deploy.demo terminal

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 4 --dist worksteal $(addprefix --ignore tests/,crash scale workers interop cluster sandboxes osworld servers)

test-slow: .venv/dev.stamp
	$(BIN)/pytest -q -n 3 --dist worksteal tests/crash tests/scale tests/workers

test-interop: .venv/dev.stamp
	$(BIN)/python -m benchmarks.compare.install gym
	$(BIN)/pytest -q -n 2 --dist worksteal tests/interop

test-cluster: .venv/dev.stamp
	$(BIN)/pytest -q tests/cluster

test-sandboxes: .venv/dev.stamp
	$(BIN)/python -m benchmarks.compare.install harbor agents gym
	$(BIN)/python -m tests.sandboxes.desktop_image
	$(BIN)/pytest -q -n 3 --dist worksteal tests/sandboxes

# Not in CI: these take gigabytes.
test-outside: test-servers test-osworld

test-servers: .venv/dev.stamp
	$(BIN)/python -m benchmarks.compare.install servers
	$(BIN)/python -m tests.servers

test-osworld: .venv/dev.stamp
	$(BIN)/python -m benchmarks.compare.install gym osworld
	$(BIN)/python -m tests.sandboxes.desktop_image
	$(BIN)/pytest -q tests/osworld

benchmark: .venv/bench.stamp
	$(BIN)/python -m benchmarks.compare

survey: .venv/dev.stamp
	$(BIN)/python -m benchmarks.survey

soak: .venv/dev.stamp
	$(BIN)/python -m tests.crash.soak $(SEED)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Perdure needs Python 3.11 or later. Name one with PYTHON=.")'
	$(PYTHON) -m venv .venv

EXTRAS_bench := [bench]
EXTRAS_demo := [demo]
EXTRAS_dev := [demo,dev,e2b,opensandbox]

.venv/%.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(EXTRAS_$*)'
	$(if $(filter dev,$*),$(BIN)/python -m pip install --quiet --no-deps mini-swe-agent==2.4.6)
	@touch $@
