# Every target sets itself up in $(VENV), on top of the packages that $(PYTHON) already has.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

RUN = $(VENV)/bin/python
SOURCES = pyproject.toml setup.py $(shell find csrc -type f)

.PHONY: demo test test-gpu lint clean

demo: $(VENV)/.ready
	$(RUN) scripts/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: $(VENV)/.ready
	PYTHON=$(RUN) scripts/test.sh $(ARGS)

test-gpu: $(VENV)/.ready
	PYTHON=$(RUN) scripts/test_gpu.sh $(ARGS)

lint: $(VENV)/.ready
	$(RUN) -m pip install --quiet $$($(RUN) scripts/set_up.py --requirements lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from clang_format import clang_format; clang_format()' \
		--dry-run --Werror $(shell find csrc -type f)

$(VENV)/.ready: $(SOURCES)
	$(PYTHON) scripts/set_up.py --venv $(VENV)
	touch $@

clean:
	rm -rf $(VENV) build dist *.egg-info hybrid_ep/*.so
