MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= In three sentences, why is the sky blue?
PYTHON ?= python3
BUNDLE_PYTHON ?= 3.12

BUILD_PACKAGES := $(shell cat cmake/debian-packages.txt) ca-certificates ccache python3-venv
TEST_PACKAGES := chromium chromium-driver git iproute2 libgtest-dev libopenmpi-dev openmpi-bin
FUZZ_PACKAGES := clang libclang-rt-dev
EMULATION_PACKAGES := g++-aarch64-linux-gnu libsimde-dev qemu-user
LINT_PACKAGES := clang-format clang-tidy

BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
CXX_FILES := $(shell find bench examples include python src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
PACKAGE_INPUTS := pyproject.toml CMakeLists.txt python/CMakeLists.txt src/CMakeLists.txt $(wildcard cmake/*) \
	python/bindings/stub_patterns.txt $(filter include/% python/% src/%,$(CXX_FILES))

# More compilers than cores only costs memory.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
# One spelling for pip and for the presets, so that ccache gives the second build what the first has compiled.
export CXX
# Passed through the environment, so that the shell leaves their text alone.
export MODEL PROMPT PYTHON

cxx_build = cmake --preset $(1) --log-level=WARNING --no-warn-unused-cli && cmake --build --preset $(1)
cxx_tests = $(call cxx_build,$(1)) && ctest --preset $(or $(2),$(1)) -j $(CMAKE_BUILD_PARALLEL_LEVEL)

.PHONY: run setup test sanitize emulate emulate-neon sweep checking-builds lint format wheel check-packages \
	gpu-bundle clean packages all-packages

run: .venv/.built
	@$(BIN)/moiety generate "$$MODEL" --dp 2 --chat --temperature 0 --prompt "$$PROMPT" || { \
		[ $$? = 1 ] && [ ! -d "$$MODEL" ] && echo "Without the hub, pass a checkpoint: make run MODEL=<folder>" >&2; \
		exit 1; }

setup: .venv/.test-dependencies
	@scripts/install-packages $(TEST_PACKAGES)

test: setup
	$(call cxx_tests,release)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

sanitize: packages
	@scripts/install-packages $(TEST_PACKAGES) $(FUZZ_PACKAGES)
	$(call cxx_tests,sanitize)
	$(call cxx_tests,races)
	$(call cxx_tests,fuzz)

emulate: emulate-neon
	$(call cxx_tests,avx512)

emulate-neon: packages
	@scripts/install-packages libgtest-dev $(EMULATION_PACKAGES)
	$(call cxx_tests,neon)

# The long checks, which add too little to be part of every run.
sweep: setup emulate
	@scripts/install-packages $(FUZZ_PACKAGES)
	$(call cxx_tests,sanitize,sanitize-all)
	$(call cxx_build,fuzz)
	build/fuzz/bin/readers-fuzzer -verbosity=0 -timeout=10 -max_total_time=120 build/fuzz/tests/fuzz/corpus tests/fuzz/seeds
	$(BIN)/python tests/python/ep_faults.py 200
	$(BIN)/python tests/python/ep_churn.py 200
	PYTHONPATH=bench $(BIN)/python tests/python/soak.py 500

# What `sanitize` and `emulate-neon` compile, without their tests.
checking-builds: all-packages
	$(foreach preset,sanitize races fuzz neon,$(call cxx_build,$(preset)) &&) true

lint: setup
	@scripts/install-packages $(LINT_PACKAGES)
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	cmake --preset lint --log-level=WARNING
	run-clang-tidy -quiet -j $(CMAKE_BUILD_PARALLEL_LEVEL) -p build/lint '^(?!.*nanobind)'

format: setup
	@scripts/install-packages clang-format
	@clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

wheel: packages
	scripts/build-wheel . dist

check-packages: setup
	scripts/check-packages

gpu-bundle: packages
	@scripts/install-packages $(TEST_PACKAGES)
	$(call cxx_build,release) --target moiety-tests attention
	rm -rf build/gpu-bundle
	scripts/build-gpu-bundle build/gpu-bundle $(BUNDLE_PYTHON)

clean:
	rm -rf build dist .venv

packages:
	@scripts/install-packages $(BUILD_PACKAGES)

all-packages:
	@scripts/install-packages $(BUILD_PACKAGES) $(TEST_PACKAGES) $(FUZZ_PACKAGES) $(EMULATION_PACKAGES) $(LINT_PACKAGES)

# The build tools live in the environment, so that a rebuild is incremental.
.venv/.created: | packages
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) nanobind scikit-build-core
	@touch $@

.venv/.built: .venv/.created $(PACKAGE_INPUTS) | packages
	@echo "Building moiety. The first time takes a few minutes."
	$(PIP_INSTALL) --no-build-isolation --editable .
	@cat build/python/nvcc-warning.txt >&2 2>/dev/null || true
	@touch $@

.venv/.test-dependencies: pyproject.toml | .venv/.built
	$(PIP_INSTALL) --no-build-isolation --editable '.[test]'
	@touch $@
