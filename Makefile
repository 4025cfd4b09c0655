# Every target but gpu-check first makes a virtual environment, with what that target needs.
SYSTEM_PYTHON ?= python3
VENV := .venv
CONSTRAINTS := constraints.txt
export REPORT := benchmarks/gpu-check.txt
BIN := $(abspath $(VENV))/bin
GPU_PYTHON := $(if $(shell test -x "$(BIN)/python" && echo yes),$(BIN)/python,$(SYSTEM_PYTHON))
INSTALL := "$(BIN)/python" -m pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PYTEST := "$(BIN)/python" -m pytest -q -n 2 --dist loadfile
# Modules are compiled on first use, which is far fewer of them, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE
export PYTHON := $(BIN)/python

QUICK := tests/test_structure.py tests/test_plan.py tests/test_optimizer.py tests/test_mixes.py \
	tests/scripts/test_random_scripts.py tests/release/test_stored_runs.py \
	tests/tensor_parallel/test_results.py tests/dependencies -k "not 4ranks"

.PHONY: demo quick test test-slow test-versions test-oldest test-newest lint docs zoo bench gpu-check

# On CPUs, so that four ranks start on any machine.
demo: $(VENV)/has-examples
	CUDA_VISIBLE_DEVICES= launch/torchrun.sh 4 examples/digits.py --strategy all_five

# The oracle's mixes, scripts as people write them, stored runs, and what we rely on in torch.
quick: $(VENV)/has-dev
	$(PYTEST) $(QUICK)

test: $(VENV)/has-dev
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-dev
	$(PYTEST) -m slow

test-versions: test-oldest test-newest

test-oldest test-newest: test-%:
	$(MAKE) quick VENV=$(VENV)/$* CONSTRAINTS=.ci/$*.txt
	METAOPT_ACCELERATOR_PATH=1 $(MAKE) quick VENV=$(VENV)/$* CONSTRAINTS=.ci/$*.txt

lint: $(VENV)/has-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/shellcheck" launch/*.sh docker/*.sh .ci/run

docs: $(VENV)/has-dev
	"$(PYTHON)" -m docs.generate

# Tiny copies of real architectures under every axis. It writes docs/models.md.
zoo: $(VENV)/has-dev
	"$(PYTHON)" -m tests.zoo

# timm's own requirements would bring torchvision, and with it another torch.
bench: $(VENV)/has-bench
	$(INSTALL) --no-deps timm
	"$(PYTHON)" benchmarks/run.py
	"$(PYTHON)" benchmarks/faults.py

# All that this machine's GPUs can show, with the Python that is there. See docs/gpus.md.
gpu-check:
	@"$(GPU_PYTHON)" -m tests.gpu "$$REPORT"

$(VENV)/pyvenv.cfg:
	$(SYSTEM_PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml $(CONSTRAINTS) | $(VENV)/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	touch $@
