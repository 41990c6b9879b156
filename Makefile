PYTHON ?= python3
BIN := .venv/bin
LOADERS := .external-loaders

.PHONY: demo test test-minimum lint bench external-loaders

demo: .venv/.base
	$(BIN)/python examples/logistic_regression.py

test: .venv/.dev
	$(BIN)/python -m pytest

# Run the framework tests with the minimum versions that pyproject.toml allows.
test-minimum:
	$(PYTHON) -m venv .venv/minimum
	.venv/minimum/bin/python -m pip install --quiet --editable '.[dev]' \
		$$(sed -nE 's/^([a-z]+) = \["\1>=([0-9.]+)"\]$$/\1==\2/p' pyproject.toml)
	CI=1 .venv/minimum/bin/python -m pytest -W ignore tests/frameworks tests/sources \
		tests/pipeline tests/test_examples.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.bench
	EXTERNAL_LOADER_ENVIRONMENTS=$(subst $() ,:,$(wildcard $(LOADERS)/*)) $(BIN)/python -m benchmarks

# Install the external loaders outside the test environment. The `shared` environment reuses the
# large torch installation of .venv. DALI has upper bounds on common packages, so its environment
# is isolated; its minimum version excludes a placeholder release. The two Albumentations packages
# have one module name.
external-loaders: .venv/.bench
	$(PYTHON) -m venv $(LOADERS)/shared
	echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo $(LOADERS)/shared/lib/*/site-packages)/base.pth
	$(LOADERS)/shared/bin/python -m pip install --quiet -r benchmarks/external_loaders/requirements.txt
	$(PYTHON) -m venv $(LOADERS)/dali
	$(LOADERS)/dali/bin/python -m pip install --quiet numpy 'nvidia-dali-cuda130>=2.4'
	for name in albumentations albumentationsx; do \
		$(PYTHON) -m venv $(LOADERS)/$$name && \
		echo $(CURDIR)/.venv/lib/*/site-packages > $$(echo $(LOADERS)/$$name/lib/*/site-packages)/base.pth && \
		$(LOADERS)/$$name/bin/python -m pip install --quiet $$name opencv-python-headless || exit; \
	done

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
