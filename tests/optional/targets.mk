# Tests with real client programs, in a separate virtual environment. The Makefile includes this file.
.PHONY: test-clients

export CLIENTS_VENV ?= .venv-clients

$(CLIENTS_VENV)/installed: tests/optional/clients.txt
	$(PYTHON) -m venv $(CLIENTS_VENV)
	$(CLIENTS_VENV)/bin/python -m pip install --quiet --requirement $<
	touch $@

test-clients: install $(CLIENTS_VENV)/installed
	$(VENV)/bin/pytest -v tests/optional/test_clients.py tests/optional/test_encoder_libraries.py $(ARGS)
