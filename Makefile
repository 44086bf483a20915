# The first Python that is new enough. Choose another with `make PYTHON=...`.
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALLED := .venv/installed
SLOW := demo scale deploy/test_running.py faults frameworks ui/browser upgrade
QUICK := $(SLOW:%=--ignore=tests/%) -n 4 --dist loadgroup
OFFLINE_CONDA := $(CURDIR)/.tools/envs/offline-conda

.PHONY: setup demo test test-demo test-deploy test-ui test-scale test-oldest test-upgrade frameworks faults histories bench
.PHONY: test-tools demo-wheels lint constraints

setup: $(INSTALLED)

demo: setup
	$(BIN)/sky-airflow demo $(ARGS)

test: setup test-tools
	$(BIN)/pytest $(QUICK) $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest tests/faults)

# Slow: installs the package and JAX several times over.
test-demo: setup test-tools
	SKY_AIRFLOW_TEST_NETWORK=real $(BIN)/pytest tests/demo $(ARGS)

# Slow: docker-compose.yml, validated and then run as plain processes.
test-deploy: setup test-tools .tools/envs/compose/bin/docker-compose
	$(BIN)/pytest tests/deploy $(ARGS)

.tools/envs/compose/bin/docker-compose:
	PATH="$$PATH:.tools/bin" micromamba create --yes --quiet --prefix $(CURDIR)/.tools/envs/compose \
		--override-channels --channel conda-forge docker-compose

# The Sky page in Chromium, against a real Airflow.
test-ui: setup test-tools demo-wheels
	scripts/install-test-tools chromium
	$(BIN)/pytest tests/ui/browser $(ARGS)

# Slow: real training stacks on the test cloud, whose machines install from a folder of wheels.
frameworks: setup test-tools demo-wheels $(OFFLINE_CONDA)/bin/conda
	for file in $(wildcard dags/jobs/*/requirements*.txt); do \
		$(BIN)/python -m pip download --quiet --dest .tools/wheels -r $$file || exit; done
	scripts/install-framework-envs
	$(BIN)/pytest tests/frameworks $(ARGS)

demo-wheels: setup
	$(BIN)/python -m pip download --quiet --no-deps --dest .tools/wheels -r sky_airflow/demo/dags/resnet/requirements.txt

# Its own packages, which it keeps, are the machines' channel. Their Python must suit the wheels.
$(OFFLINE_CONDA)/bin/conda: | setup
	PATH="$$PATH:.tools/bin" CONDA_PKGS_DIRS=$(OFFLINE_CONDA)-packages micromamba create --yes --quiet \
		--prefix $(OFFLINE_CONDA) --override-channels --channel conda-forge conda pip \
		python=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')

# Slow: Airflow on Postgres, Redis and Celery, broken on purpose. ARGS="--only worker,reboot:job" runs less.
faults: setup test-tools
	$(BIN)/python -m tests.faults $(ARGS)

# Slow: random histories of runs, against an oracle for outputs and code. ARGS="--replay 7" shows one.
histories: setup
	$(BIN)/python -m tests.histories $(or $(ARGS),--count 2000)

# Work that each released commit left in flight must finish under this one. Needs the git history.
test-upgrade: setup test-tools
	$(BIN)/pytest tests/upgrade $(ARGS)

# Slow, and wants idle cores. ARGS="--rows warm_job,fan_out --repeat 1" runs less.
bench: setup
	scripts/install-bench-tools
	$(BIN)/python -m benchmarks $(ARGS)

test-scale: setup
	$(BIN)/pytest tests/scale -s $(ARGS)

# In an environment of its own, with the oldest Airflow that the package allows.
test-oldest: setup test-tools
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .tools/oldest
	$(BIN)/uv pip install --quiet --python .tools/oldest --system-certs --compile-bytecode \
		'apache-airflow==3.3.*' -e '.[dev]'
	.tools/oldest/bin/pytest $(QUICK) $(ARGS)

test-tools:
	scripts/install-test-tools

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what pyproject.toml has gained and keeps the other pins. ARGS=--upgrade renews them all.
# Resolving for the oldest Python gives one version of each package that the newer ones accept too.
constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --python-version 3.11 --system-certs \
		--no-header --no-annotate --quiet --output-file constraints.txt $(ARGS)

# uv is much faster, but only pip knows a mirror that is set in pip's own configuration.
$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --system-certs --compile-bytecode -c constraints.txt -e '.[dev]' \
		|| $(BIN)/python -m pip install -c constraints.txt -e '.[dev]'
	touch $@

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer is needed. Install it, or name it: make PYTHON=/path/to/python"; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { \
		echo "$(PYTHON) cannot create virtual environments. On Debian or Ubuntu: sudo apt-get install $$( \
		$(PYTHON) -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')"; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
