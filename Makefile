# EXTRA chooses the faiss build: `make demo EXTRA=gpu`.
EXTRA ?= cpu
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed-$(EXTRA)

.PHONY: install demo test lint gpu-wheels gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml .python-version
	PYTHON=$(PYTHON) tools/install.sh ".[$(EXTRA),dev]"
	touch $@

demo: install
	$(BIN)/f2c demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a GPU machine without a network: run this elsewhere, and bring wheels/ along.
GPU_PYTHON ?= 3.12
gpu-wheels:
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(GPU_PYTHON) \
		--requirement tools/gpu-requirements.txt

gpu-check:
	PYTHON=$(PYTHON) tools/gpu_check.sh $(ROWS)
