PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/with-demo
	$(BIN)/python examples/quickstart.py

# Idle BLAS threads busy-wait, and would take the cores of the other workers.
test: $(VENV)/with-test
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/with-test $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get an environment of their own, with JAX's CUDA build if there is an NVIDIA GPU.
bench:
	$(MAKE) VENV=$(VENV)-bench ALSO="$$(command -v nvidia-smi >/dev/null && echo 'jax[cuda12]')" $(VENV)-bench/with-bench
	$(VENV)-bench/bin/python -m benchmarks.$$(command -v nvidia-smi >/dev/null && echo gpu || echo table) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]" $(ALSO)
	touch $@
