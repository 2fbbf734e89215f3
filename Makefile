# Each target does its own set-up, in $(VENV). All that it needs is Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
# To use one build of torch: make test TORCH='torch==2.14.1 torchvision==0.29.1'
TORCH ?=
BIN := $(VENV)/bin
PY := $(BIN)/python
OLDEST ?= $(VENV)-oldest
OLD_DEPS ?= $(VENV)-old-deps
# Those two are installed with no bytecode, so the first import must keep its own.
TEST_ENV := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=

.PHONY: demo test test-gpu test-slurm test-oldest test-old-deps lint benchmarks benchmark-gpu

demo: $(VENV)/.studies
	$(PY) -m studies.digits

# The CUDA tests run on the null GPU, which needs a CUDA build of torch and a C compiler.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(PY) -m pytest -n 2 --dist loadfile

test-gpu: $(VENV)/.dev
	$(PY) -m pytest --real-gpu tests/gpu tests/device/test_recordings.py

test-slurm: $(VENV)/.dev
	$(PY) -m tests.lab.slurm

# The lowest declared version of every dependency. To run a part: make test-oldest TESTS=tests/store
test-oldest: $(OLDEST)/.installed
	$(TEST_ENV) $(OLDEST)/bin/python -m pytest -n 2 --dist loadfile $(TESTS)

# For CI: the same but for torch, on a few tests for each dependency. One process starts each server once.
# Plugins are named, since those of the newer packages behind the old ones cannot be imported.
test-old-deps: $(OLD_DEPS)/.installed
	$(TEST_ENV) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(OLD_DEPS)/bin/python -m pytest -p pytest_timeout @tests/old_deps.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `scripts` needs the benchmarks extra, and `estimate_published` other people's tables: see docs/benchmarks.md.
benchmarks: $(VENV)/.dev
	for name in accuracy speed checks waste ranks estimate_h100 estimate_detector; do $(PY) -m benchmarks.$$name || exit 1; done
	for name in cuda_safety undescribed; do \
		$(PY) -m tests.null_gpu --mib 8192 $(PY) -m benchmarks.$$name || exit 1; \
	done
	for row in small mixed lost cpu flat; do $(PY) -m benchmarks.optimize $$row || exit 1; done
	$(PY) -m benchmarks.workspaces; status=$$?; $(PY) -m benchmarks.speeds && exit $$status

benchmark-gpu: $(VENV)/.dev
	$(PY) -m benchmarks.gpu

$(PY):
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra that is installed.
$(VENV)/.studies $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet --disable-pip-version-check $(foreach requirement,$(TORCH),'$(requirement)') --editable '.[$*]'
	touch $@

# Each "name>=version" of pyproject.toml, as name==version.
LOWEST = grep -oE '"[][A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/'
# Two bounds that their owners leave out: new pyarrow needs NumPy 2, and old Starlette's test client httpx 0.27.
INSTALL_LOWEST = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
	--requirement $(@D)/lowest.txt 'pyarrow<25' 'httpx<0.28' --editable '.[dev]'

$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(LOWEST) > $(@D)/lowest.txt
	$(INSTALL_LOWEST)
	touch $@

# It sees the packages of $(VENV) behind its own, so torch is not installed twice.
# transformers imports any `kernels` that it finds there, so it gets the one that it was made for.
SITE = -c 'import site; print(site.getsitepackages()[0])'
$(OLD_DEPS)/.installed: $(VENV)/.dev
	$(PY) -m venv --without-pip $(@D)
	$(PY) $(SITE) > "$$($(@D)/bin/python $(SITE))/shared.pth"
	$(LOWEST) | grep -v '^torch==' | sed 's/^transformers/&[kernels]/' > $(@D)/lowest.txt
	$(INSTALL_LOWEST)
	touch $@
