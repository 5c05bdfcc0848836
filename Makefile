PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# A file stays on one worker, which builds its fixtures once. tests/conftest.py orders the files.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# What the Dockerfile installs: enough to predict from an export and to serve it.
SERVING := bm25s chardet fastapi filelock httptools hydra-core numkong numpy onnxruntime prometheus-client \
	pydantic pystemmer python-calamine pyyaml rich safetensors selectolax semantic-text-splitter tokenizers \
	tqdm uvicorn uvloop

.PHONY: demo test test-all test-image lint docs site lock serve-lock

demo: $(INSTALLED)
	mkdir -p outputs
	cd "$$(mktemp -d outputs/demo-XXXX)" && PATH="$(CURDIR)/$(BIN):$$PATH" sh "$(CURDIR)/examples/demo.sh"

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(PYTEST_ARGS)

test-image:
	$(PYTHON) .ci/image.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/make_reference.py
	$(MAKE) site

site: $(INSTALLED)
	$(BIN)/mkdocs build

# Pins what is installed in .venv. A local build tag, such as +cpu, would tie the file to one platform.
lock:
	$(BIN)/pip freeze --all --exclude pip --exclude-editable | sed 's/+cpu$$//' | grep -v -i -E '^(nvidia|cuda|triton)' > requirements.lock

# At the versions of requirements.lock, which are those that the tests have seen.
serve-lock:
	$(PYTHON) -m venv --clear build/serve
	build/serve/bin/pip install --quiet --constraint requirements.lock $(SERVING)
	build/serve/bin/pip freeze > requirements-serve.lock

$(INSTALLED): requirements.lock setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_ARGS) -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
