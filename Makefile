PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo chat test test-llama test-cuda test-opencl test-ported test-viz test-onnx lint bench docs

demo: .venv/installed
	$(BIN)/python examples/train_gpt.py --devices 2

chat: .venv/installed-chat
	$(BIN)/python examples/llama.py $(ARGS)

test: lint
	test/install_tools.sh $(BIN)/python
	$(BIN)/python -m pytest -q -n auto

# Downloads SmolLM2-135M-Instruct.
test-llama: .venv/installed-test
	$(BIN)/python -m pytest -q -m '' test/test_smollm.py test/test_llama.py

ON_CUDA := -m pytest -q -n auto -m '' -k 'not test_conformance or CUDA' \
	test/backends/test_conformance.py test/tensor/test_ops.py test/jit test/sharding test/loops \
	test/engine test/backends/cuda/test_gpt_example.py

# With no GPU: on emulated ones, and then through the real driver calls on a stand-in.
test-cuda: .venv/installed-test
	test/install_tools.sh $(BIN)/python
	$(BIN)/python -m pytest -q -n auto -m '' test/codegen/test_gpu_families.py \
		test/backends/cuda/test_ptxas.py
	DEV=CUDA CUDA_EMULATE=8 $(BIN)/python $(ON_CUDA)
	$(BIN)/python -m test.backends.cuda.stand_in $(ON_CUDA)

test-ported: .venv/installed-test
	$(BIN)/python -m pytest -q -n auto -m '' test/ported test/tensor/test_linalg.py \
		test/tensor/test_ops.py::test_three_uneven_shards

# OPENCL_ENV may name a conda environment with more drivers, such as Intel's for processors.
test-opencl: .venv/installed-test
	test/install_tools.sh $(BIN)/python
	$(BIN)/python -m test.backends.opencl_drivers $(if $(OPENCL_ENV),--env '$(OPENCL_ENV)') -n auto

# Thousands of random programs, more window sizes, and the page of the GPT example.
test-viz: .venv/installed-test
	test/install_tools.sh $(BIN)/python
	$(BIN)/python -m pytest -q -n auto -m '' test/viz

# It downloads about 2 GB of models.
test-onnx: .venv/installed-test
	$(BIN)/python -m pytest -q -n auto -m '' test/onnx

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-bench
	$(BIN)/python -m bench

docs: .venv/installed
	$(BIN)/python docs/make_reference.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-chat: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[examples]'
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*,torch,examples,plan,mpi]'
	touch $@
