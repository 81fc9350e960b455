# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --enforce-eager"
PYTHON ?= python3
VENV ?= .venv
ARGS ?= Qwen/Qwen3-0.6B --enforce-eager --max-model-len 4096

BIN := $(VENV)/bin
# PyPI's own torch brings gigabytes of CUDA. Only a CPU build can match this version.
TORCH := torch==2.13.0+cpu

# The folders are listed too, so that a file which is moved or deleted also causes a rebuild.
CSRC := $(shell find ops/csrc 2>/dev/null)

.PHONY: serve test sanitize sanitized-kernels emulate emulated-kernels lint install torch

serve: install
	$(BIN)/serve $(ARGS)

# The whole suite runs in two processes: much of it waits for a start or for the compiler.
# Idle OpenMP threads must then spin only briefly, or they take each other's cores.
test: $(VENV)/.dev
	GOMP_SPINCOUNT=2000 $(BIN)/pytest $(or $(TESTS),--numprocesses 2 --dist loadfile)

# The kernels' tests under ASan and UBSan: by default, on the level that this CPU is given.
LEVELS ?= $(shell $(BIN)/python -c 'from corelm.ops.runtime import isa; print(isa.choose_level("auto"))')
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
sanitized-kernels: $(VENV)/.corelm
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-C 'cmake.define.LEVELS=$(LEVELS)' -C 'cmake.define.CMAKE_CXX_FLAGS_RELEASE=$(SANITIZERS)'

sanitize: sanitized-kernels $(VENV)/.dev
	ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		GOMP_SPINCOUNT=2000 $(BIN)/pytest tests/ops --ignore tests/ops/runtime --capture=sys \
		--numprocesses 2 --kernels build/sanitized/corelm $(TESTS)

# The kernels' tests on levels that this CPU lacks: Arm under qemu, and AMX as a scalar model.
EMULATED ?= neon_i8mm amx_model
emulated-kernels: $(addprefix build/emulated/,$(EMULATED))

emulate: emulated-kernels $(VENV)/.dev
	$(BIN)/pytest $(or $(TESTS),tests/ops/test_formats_at_start.py) \
		--emulate $(addprefix build/emulated/,$(EMULATED))

CXX_neon := aarch64-linux-gnu-g++ -static
CXX_neon_dotprod := $(CXX_neon) -march=armv8.2-a+dotprod
CXX_neon_i8mm := $(CXX_neon) -march=armv8.2-a+dotprod+i8mm
CXX_amx_model := g++
EMULATED_SOURCES := $(filter-out %/module.cpp,$(filter %.cpp,$(CSRC))) tests/emulated/serve_calls.cpp

build/emulated/%: $(CSRC) tests/emulated/serve_calls.cpp tests/emulated/amx_model.h
	@mkdir -p $(@D)
	$(CXX_$*) -std=c++20 $(or $(OPTIMIZE),-Og) -fopenmp -ffp-contract=off -fno-math-errno -Wall -Werror \
		-Iops/csrc -Iops/csrc/isa -Itests/emulated -DCORELM_ISA_HEADER='"$*.h"' $(EMULATED_SOURCES) -o $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.corelm

torch: $(VENV)/.torch

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# From an index that pip already knows, else from PyTorch's.
$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) 2>/dev/null || \
		$(BIN)/pip install $(TORCH) --index-url https://download.pytorch.org/whl/cpu
	touch $@

$(VENV)/.corelm: $(VENV)/.torch pyproject.toml CMakeLists.txt $(CSRC)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.corelm requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
