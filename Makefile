# Every target first makes a virtual environment in .venv, with what that target needs.
SYSTEM_PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := "$(BIN)/python" -m pip install --quiet --no-compile --constraint constraints.txt
# Modules are compiled on first use, which is far fewer of them, and must then be kept.
unexport PYTHONDONTWRITEBYTECODE
export PYTHON := $(BIN)/python

QUICK := tests/test_structure.py tests/test_plan.py tests/test_optimizer.py tests/test_mixes.py \
	tests/scripts/test_random_scripts.py tests/release/test_stored_runs.py \
	tests/tensor_parallel/test_results.py -k "not 4ranks"

.PHONY: demo quick test lint docs bench gpu-check

# On CPUs, so that four ranks start on any machine.
demo: .venv/has-examples
	CUDA_VISIBLE_DEVICES= launch/torchrun.sh 4 examples/digits.py --strategy all_five

# The oracle's mixes, scripts as people write them, and what the last release offered.
quick: .venv/has-dev
	"$(PYTHON)" -m pytest -q -n 2 --dist loadfile $(QUICK)

test: .venv/has-dev
	"$(PYTHON)" -m pytest -q -n 2 --dist loadfile

lint: .venv/has-dev
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/shellcheck" launch/*.sh docker/*.sh .ci/run

docs: .venv/has-dev
	"$(PYTHON)" -m docs.generate

# timm's own requirements would bring torchvision, and with it another torch.
bench: .venv/has-bench
	$(INSTALL) --no-deps timm
	"$(PYTHON)" benchmarks/run.py
	"$(PYTHON)" benchmarks/faults.py

# All that this machine's GPUs can show. docs/gpus.md describes it.
gpu-check: .venv/has-dev
	@"$(PYTHON)" -c "import sys, torch; torch.cuda.is_available() or sys.exit('error: torch sees no GPU.')"
	"$(PYTHON)" -m pytest -q -rs tests/test_cuda.py; status=$$?; \
	"$(PYTHON)" benchmarks/one_gpu.py && exit $$status

.venv/pyvenv.cfg:
	$(SYSTEM_PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --editable ".[$*]"
	touch $@
