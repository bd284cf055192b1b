# Each target sets up .venv first. PYTHON picks the interpreter that it is made from.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := CMakeLists.txt $(shell find csrc -type f)

.PHONY: train test lint install peers

train: install
	$(BIN)/fastrl train ppo CartPole-v1

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

install: .venv/installed

# The libraries that the benchmarks compare with.
peers: install
	$(PIP) --no-deps --requirement bench/requirements.txt

.venv/prepared: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch scikit-build-core pybind11 ninja
	touch $@

# Editable, so that changes to Python apply at once; changes to C++ rebuild what they touch.
.venv/installed: .venv/prepared pyproject.toml $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --config-settings build-dir=build --editable '.[all]'
	touch $@
