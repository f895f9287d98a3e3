PYTHON ?= python3
BIN := .venv/bin
STUBS ?= protos
export PATH := $(PATH):/usr/sbin:$(CURDIR)/.venv-programs/bin
# The tests and benchmarks start hundreds of processes, which must not each compile the source.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-arm test-deploy lint stubs requirements bench

demo: .venv/installed
	$(BIN)/hushfleet demo

# The tests wait for servers so much that two cores need four workers.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

# These need Debian, and the second needs root and `.ci/install deploy`.
test-arm: .venv/installed
	$(BIN)/pytest tests/deploy/test_arm.py -k imports

test-deploy: .venv/installed
	shellcheck .ci/* deploy/device/install.sh
	$(BIN)/pytest --verbose --timeout 7200 tests/deploy

bench: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	for name in $(filter-out bench/harness.py bench/rig.py bench/served.py,$(wildcard bench/*.py)); do \
	  echo "== $$name"; $(BIN)/python $$name $(if $(DATA),--data $(DATA)) || failed=1; done; \
	  [ -z "$$failed" ]

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent \
	  -p hushfleet -p hushfleet_owner -p hushfleet_reader -p hushfleet_optim -p hushfleet_cli
	$(BIN)/lint-imports --no-cache
	fresh=$$(mktemp -d) && $(MAKE) --silent stubs STUBS=$$fresh && \
	  diff -r -x '*.proto' -x '__*' -x py.typed $$fresh/hushfleet_protos protos/hushfleet_protos

stubs: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos \
	  --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
	  --mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) protos/hushfleet_protos/*.proto

# $(call pin,GROUP,FILE) resolves a role's dependencies for every system and supported Python.
pin = $(BIN)/uv pip compile --quiet --no-python-downloads --universal --python-version 3.11 \
  --no-annotate --constraint constraints.txt --custom-compile-command 'make requirements' \
  --group $(1) -o deploy/$(2)

requirements: .venv/installed
	$(call pin,reader,reader/requirements.txt)
	$(call pin,cloud,cloud/requirements.txt)
	$(call pin,device,device/requirements.txt)
	$(call pin,training,device/requirements-training.txt)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --only-binary :all: --constraint constraints.txt --editable '.[dev]'
	touch $@
