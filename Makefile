# Each target sets up what it needs in .venv. ONNX Runtime has no build for a later Python than this.
PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin

# pip compiles nothing, so Python must cache each module that it imports, or every process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.base
	$(BIN)/wmrt demo --out demo --resume

# One process a core, so one thread a process.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder $(ARGS)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto tests/stand_in

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python $(VENV)
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable ".[sim,dev,cluster]"
	$(BIN)/pip install --no-deps dm-control ogbench openpi-client
	touch $@ $(VENV)/.base
