PYTHON ?= python3
BIN := .venv/bin
PROFILE ?= channels/memory.toml

.PHONY: demo test lint soak bench interop

demo: .venv/.demo
	$(BIN)/python examples/order_approval.py $(PROFILE)

test: .venv/.dev .venv/servers
	$(BIN)/python -m compileall -q src tests scripts # for the many processes that the tests start
	$(BIN)/pytest -n4 --dist loadgroup $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(ARGS)

interop: .venv/.dev
	$(BIN)/pytest interop $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A first start downloads a server, which must not count against a test's time. Tests report one that fails.
.venv/servers: $(wildcard scripts/servers/*.py) | $(BIN)/python
	for name in kafka amqp amqp1 nats pulsar postgres temporal registry; do \
		$(BIN)/python scripts/brokers up $$name --dir .brokers/first >/dev/null; \
		$(BIN)/python scripts/brokers down $$name --dir .brokers/first; \
	done
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
