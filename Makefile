# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --enforce-eager"
PYTHON ?= python3
VENV ?= .venv
ARGS ?= Qwen/Qwen3-0.6B --enforce-eager
# The instruction sets to build: native, all, or names such as "avx2 avx512".
LEVELS ?= native

BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet
BUILD := $(VENV)/build
# PyPI's own torch brings gigabytes of CUDA, on Arm too. Only a CPU build can match this version.
TORCH := torch==2.13.0+cpu

# The folders are listed too, so that a file which is moved or deleted also counts as a change.
CSRC := $(shell find ops/csrc 2>/dev/null)

.PHONY: serve install dev test sanitize sanitized-kernels emulate emulated-kernels lint wheel
.PHONY: kernels packages torch

serve: install
	$(BIN)/serve $(ARGS)

# pip works on one core and waits for the network, so the kernels compile beside it.
TOGETHER = $(MAKE) --no-print-directory --jobs 2 LEVELS='$(LEVELS)'
install: | $(BIN)/pip
	@+$(TOGETHER) packages kernels

dev: | $(BIN)/pip
	@+$(TOGETHER) packages kernels $(VENV)/.dev

# The whole suite runs in two processes: much of it waits for a start or for the compiler.
# Idle OpenMP threads must then spin only briefly, or they take each other's cores.
test: LEVELS = all
test: dev
	GOMP_SPINCOUNT=2000 $(BIN)/pytest $(or $(TESTS),--numprocesses 2 --dist loadfile)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels must share torch's OpenMP runtime and its threads, so the wheel brings no second one.
wheel: $(VENV)/.tools
	$(PIP) auditwheel patchelf
	rm -f $(BUILD)/*.whl
	$(IN_VENV) pip wheel --verbose --no-deps --no-build-isolation --wheel-dir $(BUILD) \
		--config-settings build-dir=$(BUILD)/wheel .
	$(IN_VENV) auditwheel repair --exclude libgomp.so.1 --wheel-dir dist $(BUILD)/*.whl

### Python packages. The stamps keep two runs of pip from installing the same one at once.

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

BUILD_REQUIRES := import tomllib; \
	print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"])
$(VENV)/.tools: pyproject.toml | $(BIN)/pip
	$(PIP) --no-compile 'cmake>=3.24' ninja $(foreach r,$(shell $(PYTHON) -c '$(BUILD_REQUIRES)'),'$r')
	@touch $@

# From an index that pip already knows, else from PyTorch's.
install_torch = $(PIP) $1 $(TORCH) 2>/dev/null || \
	$(BIN)/pip install $1 $(TORCH) --index-url https://download.pytorch.org/whl/cpu

torch: | $(BIN)/pip
	$(call install_torch)

# Without its dependencies it shares no package with the tools, so the two can install at once.
$(VENV)/.torch: pyproject.toml | $(BIN)/pip
	$(call install_torch,--no-compile --no-deps)
	@touch $@

# corelm is installed as a link to src/, without kernels: those are built below.
$(VENV)/.packages: $(VENV)/.torch $(VENV)/.tools
	$(PIP) --no-compile --no-build-isolation --editable . \
		--config-settings wheel.cmake=false --config-settings editable.mode=inplace
	$(BIN)/python scripts/compile_bytecode.py
	@touch $@

packages: $(VENV)/.packages
	@$(BIN)/python -m compileall -q configs model ops server src

$(VENV)/.dev: $(VENV)/.packages requirements-dev.txt
	$(PIP) --requirement requirements-dev.txt
	@touch $@

### Kernels. Their objects stay in $(BUILD), and ninja compiles only those that are out of date.

IN_VENV := PATH="$(abspath $(BIN)):$$PATH"
# ninja chooses its own number of jobs. Beside pip it is niced, or pip would finish last and alone.
NINJA := env MAKEFLAGS= $(BIN)/ninja
NATIVE = $(shell $(PYTHON) scripts/native_levels.py)
# The CMake targets of LEVELS, where the word native stands for $1.
targets = $(patsubst _kernels_all,all,$(addprefix _kernels_,$(subst native,$1,$(subst ;, ,$(LEVELS)))))
# Sets up a build in the folder of the target, which links its modules into $1.
configure = $(IN_VENV) cmake -S . -B $(@D) -G Ninja --log-level WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE=$(abspath $(BIN))/python -Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)" \
	-DCMAKE_LIBRARY_OUTPUT_DIRECTORY=$(abspath $1)

# After a change every level is removed, so that one which is not rebuilt cannot be loaded.
$(BUILD)/kernels/.current: $(VENV)/.tools CMakeLists.txt $(CSRC)
	rm -f src/corelm/_kernels_*.so
	@$(call configure,src/corelm) -DONLY_LEVEL='$(if $(filter native,$(LEVELS)),$(NATIVE))'
	@touch $@

kernels: $(BUILD)/kernels/.current
	@nice -n 5 $(NINJA) -C $(<D) $(call targets,$(NATIVE))

# The kernels' tests under ASan and UBSan: by default, on the level that this CPU is given.
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
$(BUILD)/sanitized/.current: $(VENV)/.tools CMakeLists.txt $(CSRC)
	rm -f $(@D)/_kernels_*.so
	@$(call configure,$(@D)) -DCMAKE_CXX_FLAGS_RELEASE='$(SANITIZERS)'
	@touch $@

sanitized-kernels: $(BUILD)/sanitized/.current
	@$(NINJA) -C $(<D) $(call targets,$(firstword $(NATIVE)))

sanitize: dev sanitized-kernels
	ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		GOMP_SPINCOUNT=2000 $(BIN)/pytest tests/ops --ignore tests/ops/runtime \
		tests/model/quantize/test_error_feedback.py --capture=sys \
		--numprocesses 2 --kernels $(BUILD)/sanitized $(TESTS)

# The kernels' tests on levels that this CPU lacks: Arm under qemu, and AMX as a scalar model.
EMULATED ?= neon_i8mm amx_model
emulated-kernels: $(addprefix build/emulated/,$(EMULATED))

emulate: dev emulated-kernels
	$(BIN)/pytest $(or $(TESTS),tests/ops/test_formats_at_start.py tests/ops/formats/test_blocks.py) \
		--emulate $(addprefix build/emulated/,$(EMULATED))

CXX_neon := aarch64-linux-gnu-g++ -static
CXX_neon_dotprod := $(CXX_neon) -march=armv8.2-a+dotprod
CXX_neon_i8mm := $(CXX_neon) -march=armv8.2-a+dotprod+i8mm
CXX_amx_model := g++
EMULATED_SOURCES := $(filter-out %/module.cpp,$(filter %.cpp,$(CSRC))) tests/emulated/serve_calls.cpp

build/emulated/%: COMPILE = $(CXX_$*) -std=c++20 $(or $(OPTIMIZE),-Og) -fopenmp -ffp-contract=off \
	-fno-math-errno -Wall -Werror -Iops/csrc -Iops/csrc/isa -Itests/emulated -DCORELM_ISA_HEADER='"$*.h"'

# Most of the time would go to parsing the same headers, so they are precompiled.
build/emulated/%: $(CSRC) tests/emulated/serve_calls.cpp tests/emulated/amx_model.h
	@mkdir -p $(@D)
	printf '#include "%s"\n' registry.h threads.h > $@.h
	$(COMPILE) -c $@.h
	$(COMPILE) -include $@.h $(EMULATED_SOURCES) -o $@
	@rm $@.h $@.h.gch
