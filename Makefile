# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --enforce-eager"
PYTHON ?= python3
VENV ?= .venv
ARGS ?= Qwen/Qwen3-0.6B --enforce-eager --max-model-len 4096

BIN := $(VENV)/bin
# PyPI's own torch brings gigabytes of CUDA. Only a CPU build can match this version.
TORCH := torch==2.13.0+cpu

# The folders are listed too, so that a file which is moved or deleted also causes a rebuild.
CSRC := $(shell find ops/csrc 2>/dev/null)

.PHONY: serve test sanitize sanitized-kernels aarch64 lint install torch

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
		$(BIN)/pytest tests/ops --capture=sys --kernels build/sanitized/corelm $(TESTS)

# Compiles the kernels for 64-bit Arm, on any Debian host. tests/aarch64.sh also runs them.
aarch64: $(patsubst ops/csrc/%.cpp,build/aarch64/%.o,$(filter %.cpp,$(CSRC)))

PYTHON_HEADERS = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
AARCH64_HEADERS := build/aarch64/headers
AARCH64_CXX = aarch64-linux-gnu-g++ -std=c++20 -Og -fopenmp -fvisibility=hidden -Wall -Werror \
	-DCORELM_MODULE=_kernels_portable -DCORELM_ISA_HEADER='"isa/portable.h"' -Iops/csrc \
	-isystem $(PYTHON_HEADERS) -isystem $(AARCH64_HEADERS)/nanobind/include \
	-idirafter $(AARCH64_HEADERS)

build/aarch64/%.o: ops/csrc/%.cpp build/aarch64/common.h.gch
	@mkdir -p $(@D)
	$(AARCH64_CXX) -include build/aarch64/common.h -c $< -o $@

# The headers that every kernel includes are parsed only once.
build/aarch64/common.h.gch: $(filter %.h,$(CSRC)) | $(AARCH64_HEADERS)
	printf '#include "%s"\n' registry.h threads.h > $(basename $@)
	$(AARCH64_CXX) $(basename $@) -o $@

# Debian's Python.h includes a pyconfig.h for each architecture. The host's will do for compiling.
$(AARCH64_HEADERS): | $(BIN)/pip
	$(BIN)/pip install --quiet --target $@ 'nanobind>=3.1,<4'
	ln -s /usr/include/$$(g++ -print-multiarch) $@/aarch64-linux-gnu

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
