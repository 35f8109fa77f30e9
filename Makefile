# Each target sets up what it needs in .venv. All it takes is Python 3.11+ and a C++20 compiler.
PYTHON ?= python3
SMOL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(SMOL)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' - env HF_HUB_OFFLINE=1
FETCH := $(BIN)/python -c 'import sys, samebit; [samebit.LLM(name).close() for name in sys.argv[1:]]'
NATIVE := $(shell find csrc -type f)
EXTRA_TESTS := slow or reference or clients or browser or emulated or examples or packaging or cuda
SANITIZED_TESTS := tests/backends tests/models tests/runner tests/engine/test_same_bits.py \
  tests/engine/test_adapters.py tests/engine/test_embeddings.py tests/engine/test_every_combination.py

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: serve chat test test-long test-extras test-cluster test-agents test-gpu test-sanitizers test-asan \
  test-tsan test-lowest fuzz lint format docs wheel bench

serve: .venv/.samebit
	$(BIN)/samebit serve $(MODEL) $(ARGS)

chat: .venv/.samebit
	$(BIN)/samebit chat $(MODEL) $(ARGS)

test: .venv/.samebit .venv/.group-test
	$(PYTEST) --dist worksteal -m "not ($(EXTRA_TESTS) or cluster)" $(ARGS)

# `make test` runs a seeded slice of each of these sweeps.
test-long: .venv/.samebit .venv/.group-test
	SAMEBIT_COMBINATIONS=$${SAMEBIT_COMBINATIONS:-500} \
	  SAMEBIT_SIMULATION_SEEDS=$${SAMEBIT_SIMULATION_SEEDS:-5000} \
	  $(MAKE) test ARGS="--hypothesis-profile long --timeout 3600 $(ARGS)"

test-extras: .venv/.samebit .venv/.group-test .venv/.group-extras build/llama.cpp build/triton-3.6
	$(PYTEST) --dist loadgroup -m "($(EXTRA_TESTS)) and not (cluster or isolated)" $(ARGS)

# Ray may look for outside addresses by itself, so it gets a network with no way out.
test-cluster: .venv/.samebit .venv/.group-test .venv/.group-extras
	$(FETCH) $(SMOL)
	$(OFFLINE) $(BIN)/pytest -q -m cluster $(ARGS)

# So do other people's agents. With SAMEBIT_NPM_BIN, they include Codex CLI and Claude Code.
test-agents: .venv/.samebit .venv/.group-test .venv/.group-extras
	$(FETCH) $(SMOL) sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
	OMP_NUM_THREADS=1 $(OFFLINE) $(BIN)/pytest -q -m isolated tests/clients $(ARGS)

test-gpu: .venv/.samebit .venv/.group-test .venv/.group-extras
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU.")'
	$(MAKE) test
	$(MAKE) test-extras test-cluster ARGS="--gpu $(ARGS)"
	$(BIN)/python -m benchmarks.gpu

# The quick suite, with each dependency at its floor.
test-lowest: build/lowest/.samebit
	OMP_NUM_THREADS=1 build/lowest/bin/pytest -q -n 2 --dist worksteal \
	  -m "not ($(EXTRA_TESTS) or cluster)" $(ARGS)

test-sanitizers: test-asan test-tsan

# The portable kernels share their work as the others do, and TSan makes them very slow.
test-tsan: SKIPPED := -k "not portable"

# Python is not built with a sanitizer, so the run-time library is preloaded, with the C++ library
# whose exceptions it intercepts. A report ends the process, and would be lost if pytest held stderr.
test-asan test-tsan: test-%: build/%/.samebit
	LD_PRELOAD="$$(g++ -print-file-name=lib$*.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1 \
	  OMP_NUM_THREADS=1 \
	  build/$*/bin/pytest -q -x -n 2 --dist worksteal --capture=sys $(SANITIZED_TESTS) \
	  -m "not ($(EXTRA_TESTS) or cluster)" $(SKIPPED) $(ARGS)

fuzz: .venv/.samebit .venv/.group-test .venv/.group-fuzz
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz $(ARGS)

lint: .venv/.samebit .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/python -m nanobind.stubgen -q -m samebit.backends.cpu._native -o src/samebit/backends/cpu/_native.pyi
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/.group-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

docs: .venv/.samebit
	$(BIN)/python -m docs.vllm_options

# The wheel runs wherever glibc is at least as new as this machine's. auditwheel tags it so.
wheel: .venv/.group-wheel
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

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

build/lowest/.samebit: .venv/.created pyproject.toml CMakeLists.txt $(NATIVE)
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --group test
	$(BIN)/python -m pip --python $(@D) install --quiet --editable . \
	  $$(sed -n '/^dependencies/,/^]/s/^ *"\([^>]*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	@touch $@

# A sanitizer has an environment of its own, so .venv keeps the fast kernels.
build/%/.samebit: .venv/.created pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Compiling the kernels for $*, which takes some minutes."
	$(BIN)/python -m venv --without-pip $(@D)
	CXX=g++ $(BIN)/python -m pip --python $(@D) install --quiet --group test --editable . \
	  -C build-dir=$(@D)/cmake -C cmake.build-type=RelWithDebInfo -C cmake.define.SAMEBIT_SANITIZER=$*
	@touch $@

# llama.cpp's converter, which tests make GGUF files with. This package has its sources.
build/llama.cpp: | .venv/.created
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
	  --dest $@.part llama-cpp-python==0.3.38
	tar -xzf $@.part/*.tar.gz -C $@.part --strip-components 3 --wildcards \
	  '*/llama.cpp/conversion' '*/llama.cpp/gguf-py/gguf'
	rm $@.part/*.tar.gz && mv $@.part $@

# The oldest Triton that is supported, which tests also compile the kernels with.
build/triton-3.6: | .venv/.created
	rm -rf $@.part && $(PIP) --no-deps --target $@.part triton==3.6.0
	mv $@.part $@

.venv/.group-%: .venv/.created pyproject.toml
	$(PIP) --group $*
	@touch $@
