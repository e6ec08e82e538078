PYTHON ?= python3
BIN := .venv/bin
C_SOURCES := $(wildcard fp4kit/kernels/cpu/csrc/* fp4kit/kernels/cuda/csrc/*/* tests/kernels/*.c)
KERNELS := ^($(shell echo $(basename $(notdir $(filter %.cu,$(C_SOURCES)))) | tr " " "|"))$$
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(1) --error-exitcode 1 \
	--report-api-errors no --kernel-name regex='$(KERNELS)' \
	$(BIN)/python -m pytest -m "$(2)" -k "not ampere and not triton"
VLLM_NEEDS := tests/plugin/vllm/requirements.txt
VLLM_PIP := .venv-vllm/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-oldest test-vllm lint format sanitize

demo: .venv/installed-base
	$(BIN)/fp4kit generate HuggingFaceTB/SmolLM2-135M-Instruct \
		"What is gravity?" --format nvfp4 --max-new-tokens 48

# Most tests keep one core busy. Those of the CPU kernel's threads choose their own number.
test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# The oldest supported transformers, in front of the latest. The latter's hub client registers a
# pytest plugin that the former's lacks.
test-oldest: .venv/installed-test .venv/oldest
	PYTHONPATH=.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 \
		$(BIN)/python -m pytest -p xdist.plugin -n 2 --dist worksteal \
		tests/plugin/hub tests/plugin/test_patch.py tests/plugin/generate tests/cli

# vLLM's engine on the CPU. An interrupt lets the tests end the servers that they started.
test-vllm: .venv-vllm/installed
	OMP_NUM_THREADS=1 timeout --signal INT --kill-after 1m 20m \
		.venv-vllm/bin/python -m pytest --exitfirst tests/plugin/vllm

lint: .venv/installed-test .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

# Needs a GPU and the CUDA toolkit. With no caching allocator, each tensor has its own bounds.
# cuda-bindings probes the driver for functions that it lacks, which would count as API errors.
# racecheck itself fails in some cases that also call cuBLAS.
sanitize: .venv/installed-test
	$(call SANITIZE,memcheck,sanitize)
	$(call SANITIZE,racecheck,sanitize and not cublas)

.venv/oldest: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --target $@ transformers==5.17.0 'huggingface_hub<2'

# vLLM's wheel alone, on the pinned torch: its CPU engine needs none of its CUDA packages.
.venv-vllm/installed: pyproject.toml constraints.txt $(VLLM_NEEDS) $(wildcard fp4kit/kernels/cpu/csrc/*)
	$(PYTHON) -m venv .venv-vllm
	$(VLLM_PIP) --editable . --requirement $(VLLM_NEEDS)
	$(VLLM_PIP) --no-deps vllm
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The stem names an extra of pyproject.toml; "base" is none.
.venv/installed-%: pyproject.toml constraints.txt $(wildcard fp4kit/kernels/cpu/csrc/*) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt \
		--editable '.$(if $(filter base,$*),,[$*])'
	touch $@
