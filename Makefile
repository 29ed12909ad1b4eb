PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
TRITON := .venv/triton
SIMULATED := tools/simulated_gpu/run
FROM_SOURCE := PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)
# Ranks often wait for each other, so two workers keep two cores busy.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
TORCH_oldest := torch==2.11.*
TORCH_newest := torch

.PHONY: demo test test-slow lint bench test-simulated-gpu test-gpu bench-gpu bench-kernels \
	test-extended test-versions

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/python examples/finetune.py --ranks 2 --compile --compare

test: $(READY)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "not slow"

test-slow: $(READY)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "slow and not extended"

test-extended: $(READY)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m extended
	$(SIMULATED) $(PYTEST) -m extended tests/gpu

test-simulated-gpu: $(READY)
	$(SIMULATED) $(PYTEST) -m "not extended" tools/simulated_gpu tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python benchmarks/step.py
	$(BIN)/torchrun --nproc-per-node 2 benchmarks/experts.py
	$(BIN)/torchrun --nproc-per-node 2 benchmarks/pipelines.py
	$(BIN)/torchrun --nproc-per-node 2 benchmarks/tensor_parallel.py
	$(BIN)/python benchmarks/real_batches.py
	$(BIN)/python benchmarks/around_training.py
	$(BIN)/python benchmarks/trainers.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/planning.py
	$(BIN)/python benchmarks/planning.py --large
	$(BIN)/python benchmarks/predictions.py
	$(BIN)/python benchmarks/shapes.py
	$(BIN)/python benchmarks/generation.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/trainer_scaling.py
	$(SIMULATED) $(BIN)/python benchmarks/counts.py

# Triton stays off the default path, since the simulator cannot run its kernels.
$(TRITON): $(READY)
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ triton==3.7.1
	touch $@

bench-kernels: $(TRITON)
	PYTHONPATH=$(TRITON) $(SIMULATED) $(BIN)/python benchmarks/kernel_counts.py $(BENCH_ARGS)

# These two use the Python at hand, with whatever CUDA build of torch it has, and install nothing.
test-gpu:
	$(FROM_SOURCE) -m pytest tests/gpu

bench-gpu:
	$(FROM_SOURCE) benchmarks/gpu/long_context.py
	$(FROM_SOURCE) benchmarks/gpu/run.py $(BENCH_ARGS)

# The suite on the oldest torch that is supported and on the newest release.
test-versions: test-torch-oldest test-torch-newest

test-torch-%:
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/pip install --quiet '$(TORCH_$*)' '.[dev]'
	CUDA_VISIBLE_DEVICES= .venv-$*/bin/pytest
