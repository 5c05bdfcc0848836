PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint lock

demo: $(INSTALLED)
	$(BIN)/python train.py

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is installed in .venv. A local build tag, such as +cpu, would tie the file to one platform.
lock:
	$(BIN)/pip freeze --all --exclude pip --exclude-editable | sed 's/+cpu$$//' | grep -v -i -E '^(nvidia|cuda|triton)' > requirements.lock

$(INSTALLED): requirements.lock setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_ARGS) -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
