PYTHON ?= python3
VENV ?= .venv
# The version of each package that may be installed.
VERSIONS ?= requirements.lock
BIN := $(VENV)/bin
TEST_EXTRAS := test,torch,examples,plan,mpi

.PHONY: demo chat test lint bench bench-engines docs lock tools test-quick test-all test-oldest test-newest \
	test-examples test-llama test-cuda test-opencl test-ported test-scale test-viz test-onnx test-arm \
	test-planner test-hosts

demo: $(VENV)/installed
	$(BIN)/python examples/train_gpt.py --devices 2

chat: $(VENV)/installed-chat
	$(BIN)/python examples/llama.py $(ARGS)

test: lint test-quick

test-quick: $(VENV)/installed-test tools
	$(BIN)/python -m pytest -q -n auto --quick

# The long tests too. It downloads about 2.5 GB of models.
test-all: lint tools
	$(BIN)/python -m pytest -q -n auto -m ''

# The quick tests at either end of the ranges in pyproject.toml, in an environment of their own.
test-oldest: RESOLUTION := lowest-direct
test-newest: RESOLUTION := highest
test-oldest test-newest: test-%: $(VENV)/installed-uv
	rm -rf build/$* && mkdir -p build/$*
	$(RESOLVE) --extra $(TEST_EXTRAS) --resolution $(RESOLUTION) -o build/$*/versions.txt
	$(MAKE) test-quick VENV=build/$* VERSIONS=build/$*/versions.txt

# A wheel, a git URL and each example, from fresh installs outside this folder.
test-examples: $(VENV)/installed
	$(INSTALL) pytest
	$(BIN)/python -m pytest -q -m '' test/test_examples.py $(ARGS)

test-arm: $(VENV)/installed-test tools
	$(BIN)/python -m pytest -q -n auto -m '' test/backends/arm

# Network namespaces need root. OPEN_MPI may name the prefix of an Open MPI, to test that too.
test-hosts: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -m long test/workers test/sharding/test_overlap.py

# Downloads SmolLM2-135M-Instruct.
test-llama: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -m '' test/test_smollm.py test/test_llama.py

ON_CUDA := -m pytest -q -n auto -m '' -k 'not test_conformance or CUDA' \
	test/backends/test_conformance.py test/tensor/test_ops.py test/jit test/sharding test/loops \
	test/engine test/backends/cuda/test_gpt_example.py

# With no GPU: on emulated ones, and then through the real driver calls on a stand-in.
test-cuda: $(VENV)/installed-test tools
	$(BIN)/python -m pytest -q -n auto -m '' test/codegen/test_gpu_families.py \
		test/backends/cuda/test_ptxas.py
	DEV=CUDA CUDA_EMULATE=8 $(BIN)/python $(ON_CUDA)
	$(BIN)/python -m test.backends.cuda.stand_in $(ON_CUDA)

test-ported: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto -m '' test/ported test/tensor/test_linalg.py \
		test/tensor/test_ops.py::test_three_uneven_shards

# OPENCL_ENV may name a conda environment with more drivers, such as Intel's for processors.
test-opencl: $(VENV)/installed-test tools
	$(BIN)/python -m test.backends.opencl_drivers $(if $(OPENCL_ENV),--env '$(OPENCL_ENV)') -n auto

test-planner: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto -m '' test/sharding/test_planner*.py

test-scale: $(VENV)/installed-test tools
	$(BIN)/python -m pytest -q -n auto -m '' test/sharding/test_pipeline.py \
		test/sharding/test_long_sequences.py test/sharding/test_vocabulary.py \
		test/sharding/test_scale_examples.py \
		test/workers/test_jobs.py::test_pipelines_and_split_sequences

# Thousands of random programs, more window sizes, and the page of the GPT example.
test-viz: $(VENV)/installed-test tools
	$(BIN)/python -m pytest -q -n auto -m '' test/viz

# It downloads about 2 GB of models.
test-onnx: $(VENV)/installed-test
	$(BIN)/python -m pytest -q -n auto -m '' test/onnx

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-bench
	$(BIN)/python -m bench

# llama.cpp is compiled for this processor, which takes minutes. OpenVINO comes without telemetry.
bench-engines: $(VENV)/installed-bench
	$(INSTALL) onnx onnxruntime
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m pip install --quiet --no-binary llama-cpp-python llama-cpp-python
	$(BIN)/python -m bench models llama --rounds 3

docs: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

tools:
	@test/install_tools.sh

RESOLVE = echo 'setuptools>=77' | $(BIN)/uv pip compile pyproject.toml - --quiet \
	--python $(BIN)/python --no-annotate --custom-compile-command 'make $@'

# After a change to pyproject.toml. `make lock ARGS=--upgrade` moves every package to its newest.
lock: $(VENV)/installed-uv
	$(RESOLVE) --all-extras --universal --python-version 3.11 -o requirements.lock $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build uses this environment's setuptools, or pip would fetch whichever is newest.
INSTALL = $(BIN)/python -m pip install --quiet --constraint $(VERSIONS) --no-build-isolation

$(VENV)/installed: pyproject.toml $(VERSIONS) | $(BIN)/python
	$(INSTALL) setuptools
	$(INSTALL) --editable .
	touch $@

$(VENV)/installed-chat: EXTRAS := examples
$(VENV)/installed-test: EXTRAS := $(TEST_EXTRAS)
$(VENV)/installed-bench: EXTRAS := bench,torch,examples,plan,mpi
$(VENV)/installed-%: $(VENV)/installed
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch $@

$(VENV)/installed-uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	touch $@
