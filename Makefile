SHELL := bash
.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help venv build demo test test-all test-integration test-gpu soak asan tsan fuzz lint format bench

# The interpreter from which a new virtual environment is made.
PYTHON ?= python3
export PYTHON
export PATH := $(CURDIR)/.venv/bin:$(PATH)

CPP_FILES = $(shell find $(wildcard benchmarks cpp tests examples) -name '*.cc' -o -name '*.h' | sort)

# $(call configure,NAME,PRESET) configures build/NAME. A cache that is older than the virtual
# environment may name another Python or another checkout, so it is dropped.
configure = cmake --preset $(2) -B build/$(1) --log-level=WARNING \
	$$([[ .venv/pyvenv.cfg -nt build/$(1)/CMakeCache.txt ]] && echo --fresh)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-18s%s\n", $$1, $$2}' $(MAKEFILE_LIST)

venv: ## Make or update .venv, with the pinned tools and this package
	@scripts/make_venv.sh .venv requirements-dev.txt --editable

build: venv ## Build the runtime and the Python extension
	@$(call configure,dev,dev) >/dev/null
	@cmake --build build/dev
	@cmake --install build/dev --component python --prefix python >/dev/null

demo: build ## Split a small GPT, and train it through a kill (DEMO_ARGS)
	monarch demo $(DEMO_ARGS)

PYTEST = python scripts/without_root_exemptions.py pytest -n 2 --dist loadfile

test: build ## Run the quick Python tests, under an ordinary user's limits (PYTEST_ARGS)
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: test ## Run those, and then the slow ones (PYTEST_ARGS)
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-integration: build ## Run 32 hosts, long fault storms, TorchTitan, and each way to install
	@cmake --build build/dev --target monarch-scale
	pytest tests/integration $(PYTEST_ARGS)

test-gpu: build ## Run the tests that need real GPUs (PYTEST_ARGS)
	pytest tests/gpu $(PYTEST_ARGS)

soak: build ## Inflict 10,000 seeded faults on real processes (SOAK_ARGS: --seed, --faults)
	python tests/soak $(SOAK_ARGS)

asan: ## Run the C++ tests under ASan and UBSan (CTEST_ARGS)
tsan: ## Run the C++ tests under TSan (CTEST_ARGS)
asan tsan: venv
	@$(call configure,$@,$@) >/dev/null
	@cmake --build build/$@
	$(LAUNCHER) ctest --test-dir build/$@ --output-on-failure --no-tests=error $(CTEST_ARGS)

FUZZ_SECONDS ?= 20
fuzz: venv ## Run each libFuzzer program for FUZZ_SECONDS (CTEST_ARGS)
	@$(call configure,fuzz,fuzz) -DMONARCH_FUZZ_SECONDS=$(FUZZ_SECONDS) >/dev/null
	@cmake --build build/fuzz
	ctest --test-dir build/fuzz --output-on-failure --no-tests=error $(CTEST_ARGS)

# Older TSan runtimes cannot start under the address randomization of recent kernels.
tsan: LAUNCHER = $(shell setarch -R true 2>/dev/null && echo setarch -R)

# mypy reads the stub that the build generates.
lint: build ## Check formatting, ruff, the layers, mypy and clang-tidy
	@clang-format --dry-run --Werror $(CPP_FILES)
	ruff format --check
	ruff check
	python scripts/check_layers.py
	mypy
	@$(call configure,lint,dev) -DMONARCH_TESTS=ON >/dev/null
	@python scripts/run_clang_tidy.py build/lint $(filter %.cc,$(CPP_FILES))

format: venv ## Format the C++ and Python files
	@clang-format -i $(CPP_FILES)
	ruff check --select I --fix
	ruff format

bench: build ## Measure against torchmonarch, Ray, TorchFT and the floors (BENCH_ARGS)
	@cmake --build build/dev --target monarch-scale
	@scripts/make_venv.sh build/peers benchmarks/requirements-peers.txt
	@scripts/make_venv.sh build/torchft examples/requirements-torchft.txt
	python benchmarks/run.py --peers-python build/peers/bin/python \
		--torchft-python build/torchft/bin/python $(BENCH_ARGS)
