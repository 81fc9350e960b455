# make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --enforce-eager"
PYTHON ?= python3
VENV ?= .venv
ARGS ?= Qwen/Qwen3-0.6B --enforce-eager --max-model-len 4096

BIN := $(VENV)/bin
# PyPI's own torch brings gigabytes of CUDA. Only a CPU build can match this version.
TORCH := torch==2.13.0+cpu

.PHONY: serve test sanitize lint install torch

serve: install
	$(BIN)/serve $(ARGS)

# The whole suite runs in two processes: much of it waits for a start or for the compiler.
test: $(VENV)/.dev
	$(BIN)/pytest $(or $(TESTS),--numprocesses 2 --dist loadfile)

# The kernels' tests under ASan and UBSan: by default, on the level that this CPU is given.
LEVELS ?= $(shell $(BIN)/python -c 'from corelm.ops.runtime import isa; print(isa.choose_level("auto"))')
SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all
sanitize: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-C 'cmake.define.LEVELS=$(LEVELS)' -C 'cmake.define.CMAKE_CXX_FLAGS_RELEASE=$(SANITIZERS)'
	ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/pytest tests/ops --capture=sys --kernels build/sanitized/corelm $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.corelm

torch: $(VENV)/.torch

# From an index that pip already knows, else from PyTorch's.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) 2>/dev/null || \
		$(BIN)/pip install $(TORCH) --index-url https://download.pytorch.org/whl/cpu
	touch $@

$(VENV)/.corelm: $(VENV)/.torch pyproject.toml CMakeLists.txt $(wildcard ops/csrc/*.* ops/csrc/*/*)
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.corelm requirements-dev.txt
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
