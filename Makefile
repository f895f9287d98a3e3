PYTHON ?= python3
BIN := .venv/bin
STUBS ?= protos

.PHONY: demo test lint stubs bench

demo: .venv/installed
	$(BIN)/hushfleet demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	for name in $(filter-out bench/harness.py bench/rig.py,$(wildcard bench/*.py)); do \
	  echo "== $$name"; $(BIN)/python $$name $(if $(DATA),--data $(DATA)) || failed=1; done; \
	  [ -z "$$failed" ]

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	fresh=$$(mktemp -d) && $(MAKE) --silent stubs STUBS=$$fresh && \
	  diff -r -x '*.proto' -x '__*' -x py.typed $$fresh/hushfleet_protos protos/hushfleet_protos

stubs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos \
	  --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
	  --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/hushfleet_protos/*.proto

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	touch $@
