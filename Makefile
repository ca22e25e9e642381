PYTHON ?= python3
BIN := .venv/bin
NEWEST := --requirement=requirements-newest.txt
export PYTHON

.PHONY: bench demo test test-long test-thorough test-newest install-newest test-torch lint stubs docs check-deploy check-slurm

demo: .venv/.demo
	$(BIN)/python examples/demo.py

# Many tests wait for a timeout, so four at a time keep two cores busy.
test: .venv/.test
	$(BIN)/pytest -n 4 --dist worksteal -m 'not long and not thorough' $(ARGS)

test-long: .venv/.test
	$(BIN)/pytest -n 4 --dist worksteal -m 'long and not thorough' $(ARGS)

test-thorough: .venv/.test
	$(BIN)/pytest -n 4 --dist worksteal -m thorough $(ARGS)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	scripts/check-imports.sh
	scripts/stubs.sh --check

# What a new torch is most likely to break. It takes several gigabytes, like each torch below.
test-newest:
	scripts/test-torch.sh torch $(NEWEST) tests/contract tests/unit/test_snapshots.py tests/unit/test_checks.py \
		tests/run/test_faults.py::test_the_cause_is_named tests/run/test_healthy.py::test_it_is_left_alone \
		tests/run/test_silent_faults.py::test_numbers_that_stand_for_different_collectives_are_not_compared \
		tests/run/test_torchrun.py::test_we_lack_no_flag_of_the_installed_torchrun $(ARGS)

install-newest:
	scripts/test-torch.sh torch $(NEWEST) --version

# All tests, on the oldest torch that we support and on the newest that pip finds.
test-torch:
	scripts/test-torch.sh oldest 'torch==2.9.*' $(ARGS)
	scripts/test-torch.sh torch $(NEWEST) $(ARGS)

stubs:
	scripts/stubs.sh

# About an hour and a half on two cores. docs/benchmarks.md has the commands for a GPU.
bench: .venv/.test
	$(BIN)/python benchmarks/downtime.py --chart docs/downtime.svg
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/restarts.py
	$(BIN)/python benchmarks/same_bits.py
	$(BIN)/python benchmarks/hand_over.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/history.py

# These two start real servers, so they are no part of `test`.
check-deploy:
	scripts/check-deploy.sh

check-slurm: .venv/.demo
	scripts/check-slurm.sh

docs: .venv/.demo
	$(BIN)/python scripts/flag_reference.py

.venv/.demo: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 numpy --editable .
	touch $@

.venv/.test: .venv/.demo
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[test,lint]'
	touch $@
