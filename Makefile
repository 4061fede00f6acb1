# Every target sets itself up in $(VENV), on top of the packages that $(PYTHON) already has.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

RUN = $(VENV)/bin/python

.PHONY: demo test test-gpu test-all lint extension clean

demo: extension
	$(RUN) scripts/demo.py $(if $(DATA),--data "$(DATA)") $(ARGS)

test: extension
	PYTHON=$(RUN) scripts/test.sh $(ARGS)

test-gpu: extension
	PYTHON=$(RUN) scripts/test_gpu.sh $(ARGS)

test-all: extension
	PYTHON=$(RUN) scripts/test_all.sh $(ARGS)

lint: $(VENV)/.ready
	$(RUN) -m pip install --quiet $$($(RUN) scripts/set_up.py --requirements lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c 'from clang_format import clang_format; clang_format()' \
		--dry-run --Werror $(shell find csrc -type f)

extension: $(VENV)/.ready
	$(RUN) scripts/set_up.py --build

$(VENV)/.ready: pyproject.toml scripts/set_up.py
	$(PYTHON) scripts/set_up.py --venv $(VENV)
	touch $@

clean:
	rm -rf $(VENV) .venv-oldest .venv-newest .venv-megatron build dist *.egg-info hybrid_ep/*.so
