# `make help` lists the targets. Each installs what it needs.
VENV ?= .venv
BIN := $(VENV)/bin
# Root's pool runs jobs as `nobody`, who could not start a Python that lives in root's home.
PYTHON ?= $(if $(filter 0,$(shell id -u)),$(firstword $(wildcard /usr/bin/python3) python3),python3)
INSTALLED := $(VENV)/installed
OLDEST := $(VENV)/oldest
INSTALLER_TEST := tests/cli/test_install.py::test_install_on_python_3_9_after_ctrl_c_and_upgrade
DATA ?= ../shared/data

.PHONY: help install demo pool test test-all test-long test-install test-oldest test-container gpu lint docs benchmark benchmark-quality benchmark-prediction benchmark-map benchmark-coverage benchmark-faults benchmark-memory benchmark-large benchmark-checkpoints

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-22s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(INSTALLED) ## Create .venv with the pinned libraries and the htctune command

$(INSTALLED): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "htctune needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint requirements.txt --editable ".[train,dev]"
	@touch $@

demo: $(INSTALLED) ## Train on a personal HTCondor pool, evict the job, and watch it resume
	@scripts/demo.sh $(VENV)

pool: $(INSTALLED) ## Open a shell with a personal HTCondor pool, to follow the tutorial in
	@scripts/pool.sh shell "$$(mktemp -u /tmp/htctune-pool.XXXXXX)" $(VENV)

# More workers than a small machine has cores, since many tests wait for a pool or a clock.
PYTEST := $(BIN)/python -m pytest -n 4 --dist loadgroup --ignore tests/container --deselect $(INSTALLER_TEST)

test: $(INSTALLED) ## Run the quick tests, with an eviction on a personal pool
	$(PYTEST) -m quick

test-all: $(INSTALLED) ## Run the tests that `make test` leaves out, apart from the longest
	$(PYTEST) -m "not quick and not long"

test-long: $(INSTALLED) test-oldest ## Run the longest tests, such as the whole tutorial; do so before a release
	$(PYTEST) -m long

test-install: $(INSTALLED) ## Install the command in an empty account, which downloads a Python and the libraries
	$(BIN)/python -m pytest $(INSTALLER_TEST)

test-oldest: $(OLDEST)/installed ## Run the tests of resuming and generating on the oldest transformers that pyproject.toml allows
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/python -m pytest -n 4 -p no:huggingface_hub tests/resume/test_guard.py tests/resume/test_resume.py \
		tests/predict/test_generation.py -k "not every_kind_of_fault"

# Only what differs from the lock, in a folder that comes first on the path. That huggingface_hub has no pytest plugin.
$(OLDEST)/installed: $(INSTALLED)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(OLDEST) \
		"transformers==$$(sed -n 's/.*"transformers>=\([0-9.]*\),.*/\1/p' pyproject.toml)" "huggingface_hub<2"
	@touch $@

gpu: ## Run every GPU test and benchmark in under ten minutes, with no network and no installing
	@scripts/gpu.sh

test-container: $(INSTALLED) ## Build an image and run jobs in it under Apptainer and Docker (as root, on a throwaway machine)
	DATA=$(DATA) $(BIN)/python -m pytest tests/container

lint: $(INSTALLED) ## Run ruff, mypy and shellcheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	shellcheck $(wildcard run.sh .ci/run scripts/*.sh htctune/access/*.sh)

docs: $(INSTALLED) ## Write docs/settings.md from htctune/settings/declarations.py
	$(BIN)/python scripts/settings_page.py > docs/settings.md

benchmark: $(INSTALLED) ## Speed against stock Trainer and TRL; DATA= names the folder with the data
	$(BIN)/python -m benchmarks.speed --data $(DATA) $(FLAGS)

benchmark-quality: $(INSTALLED) ## What the defaults deliver on small samples, against linear models; DATA= as above
	$(BIN)/python -m benchmarks.quality --data $(DATA) $(FLAGS)

benchmark-prediction: $(INSTALLED) ## Speed and memory of predict.py against pipeline; DATA= as above
	$(BIN)/python -m benchmarks.prediction --data $(DATA) $(FLAGS)

benchmark-map: $(INSTALLED) ## Speed and memory of job.map and its examples, against their rivals; DATA= as above
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(VENV)/rivals sentence-transformers
	PYTHONPATH=$(abspath $(VENV)/rivals) $(BIN)/python -m benchmarks.mapping --data $(DATA) $(FLAGS)

benchmark-coverage: $(INSTALLED) ## How often the intervals of compare and estimate cover the truth; DATA= as above
	$(BIN)/python -m benchmarks.coverage --data $(DATA) $(FLAGS)

benchmark-faults: $(INSTALLED) ## Put 200 kills, evictions and damages into real runs
	$(BIN)/python -m benchmarks.faults $(FLAGS)

benchmark-memory: $(INSTALLED) ## Peak memory and time as the data grows; DATA= as above
	$(BIN)/python -m benchmarks.memory --data $(DATA) $(FLAGS)

benchmark-large: $(INSTALLED) ## Each process's memory with --fsdp and with --load_in_4bit
	$(BIN)/python -m benchmarks.large

benchmark-checkpoints: $(INSTALLED) ## What saving and resuming bert-base-cased costs
	$(BIN)/python -m benchmarks.checkpoints $(FLAGS)

include scripts/image.mk
