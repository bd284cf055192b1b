# Each target sets up .venv first. PYTHON picks the interpreter that it is made from.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := CMakeLists.txt $(shell find csrc -type f)
RELEASE := 6f45143
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: train test lint install peers release

train: install
	$(BIN)/fastrl train ppo CartPole-v1

# Most tests expect the CPU's results and messages, so only those marked cuda may see a GPU.
test: install
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not cuda'
	$(BIN)/pytest -m cuda

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	find csrc bench -name '*.h' -o -name '*.cpp' -o -name '*.cu' | xargs $(BIN)/clang-format --dry-run --Werror

install: .venv/installed

# The libraries that the benchmarks compare with.
peers: install
	$(PIP) --no-deps --requirement bench/requirements.txt

# The last release, which the benchmarks compare with when given --release.
release: .release/$(RELEASE)

# It finds its dependencies in .venv, after its own packages. So it needs no second copy of torch,
# and a comparison differs in nothing but fastrl.
.release/$(RELEASE): | .venv/installed
	rm -rf .release
	$(BIN)/python -m venv --without-pip .release
	$(BIN)/python $(SITE_PACKAGES) > "$$(.release/bin/python $(SITE_PACKAGES))/dependencies.pth"
	git archive --prefix source/ --output .release/source.tar $(RELEASE)
	tar --extract --file .release/source.tar --directory .release
	FASTRL_CUDA=OFF PATH="$(abspath $(BIN)):$$PATH" .release/bin/python -m pip install \
		--constraint constraints.txt --no-build-isolation .release/source
	rm -r .release/source .release/source.tar
	touch $@

.venv/prepared: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch scikit-build-core pybind11 cmake ninja
	touch $@

# Editable, so that changes to Python apply at once; changes to C++ rebuild what they touch.
.venv/installed: .venv/prepared pyproject.toml $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --config-settings build-dir=build --editable '.[all]'
	touch $@
