PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
QUESTION ?= What is the capital of France?

.PHONY: run test lint docs

run: $(VENV)/ready
	@echo 'Most of the next minute or two is TensorRT, building an engine for each rank.'
	$(BIN)/glulam generate $(MODEL) "$(QUESTION)" --quant fp8 --tp 2 \
		--tensorrt-dir build/engine --offline-fallback

# Tests start hundreds of Pythons, each of which would compile the package if no bytecode were kept.
test: $(VENV)/ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/ready
	test -x $(BIN)/pdoc || $(BIN)/pip install --quiet --editable '.[docs]'
	$(BIN)/pdoc --output-directory build/docs glulam glulam.checkpoint glulam.testing
	@echo 'The API reference is in build/docs/index.html.'

# Where the system has no MPI, the MPICH wheel puts one inside the environment.
$(VENV)/ready: pyproject.toml
	@echo 'Installing torch, TensorRT-RTX and the rest into $(VENV). This takes a few minutes, once.'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	command -v mpirun > /dev/null || $(BIN)/pip install --quiet mpich
	touch $@
