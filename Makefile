# Every target sets up what it needs in .venv, except test-lowest, which has a venv of its own.
PYTHON ?= $$(command -v python3.11 || echo python3)
BIN := .venv/bin
NATIVE := $(wildcard raydata_feed/native/*.[ch] raydata_feed/native/*/*.[ch])

# The user's pattern reaches the demo through the environment, expanded by neither make nor a shell.
ifdef DATA
override DATA := $(value DATA)
export DATA
endif

.PHONY: demo test test-slow test-lowest fuzz lint bench dist setup

demo: .venv/has-package
	@$(BIN)/python examples/demo.py

PYTEST = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest
# Two files at a time, since many tests spend their time waiting for Ray.
TWO_AT_A_TIME = --numprocesses 2 --dist loadfile

test: .venv/has-test
	$(PYTEST) $(TWO_AT_A_TIME) $(ARGS)

test-slow: .venv/has-test
	$(PYTEST) $(TWO_AT_A_TIME) -m slow $(ARGS)

# The tests, with the oldest version of each dependency that pyproject.toml allows.
LOWEST ?= build/lowest
test-lowest: BIN := $(LOWEST)/bin
test-lowest: $(LOWEST)/has-test
	$(PYTEST) $(TWO_AT_A_TIME) $(ARGS)

# Builds a copy of the package with sanitizers in build/fuzz, and fuzzes it. FUZZ_SEED repeats a run.
FUZZ_SECONDS ?= 1200
fuzz: .venv/has-test
	$(BIN)/python tests/support/fuzz/sanitize.py --seconds $(FUZZ_SECONDS) $(if $(FUZZ_SEED),--seed $(FUZZ_SEED))

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

# The wheel is built from the sdist, so a file that the sdist lacks fails here.
dist: .venv/has-dist
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/python .ci/check_dist.py dist

# Installs all that `test` and `lint` need, so that they can then run with no network.
setup: .venv/has-test .venv/has-lint

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An editable install also compiles the C module.
.venv/has-package: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/has-%: pyproject.toml setup.py $(NATIVE) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(LOWEST)/has-test: pyproject.toml setup.py .ci/lowest.py $(NATIVE)
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[test]' \
		$$($(LOWEST)/bin/python .ci/lowest.py)
	@touch $@
