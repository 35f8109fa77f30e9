# Each target sets up what it needs in .venv. All it takes is Python 3.11+ and a C++20 compiler.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2
NATIVE := $(shell find csrc -type f)
EXTRA_TESTS := reference or clients or browser or emulated or examples or packaging

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: serve chat test test-extras lint format bench

serve: .venv/.samebit
	$(BIN)/samebit serve $(MODEL) $(ARGS)

chat: .venv/.samebit
	$(BIN)/samebit chat $(MODEL) $(ARGS)

test: .venv/.samebit .venv/.group-test
	$(PYTEST) --dist worksteal -m "not ($(EXTRA_TESTS))" $(ARGS)

test-extras: .venv/.samebit .venv/.group-test .venv/.group-extras
	$(PYTEST) --dist loadgroup -m "$(EXTRA_TESTS)" $(ARGS)

lint: .venv/.samebit .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/.group-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

# Of a server that `make serve` has started.
bench: .venv/.samebit
	$(BIN)/samebit bench http://127.0.0.1:8000 $(ARGS)

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("samebit needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	@touch $@

.venv/.samebit: .venv/.created pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing samebit and compiling its kernels, which takes a minute or so."
	$(PIP) --editable .
	@touch $@

.venv/.group-%: .venv/.created pyproject.toml
	$(PIP) --group $*
	@touch $@
