PYTHON ?= python3
# The release that the published figures were measured with. Octavo itself takes 2.11 and later.
TORCH ?= torch==2.13.0
OTHER_PYTHON ?= python3.12
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
WHEELS_PYTHON ?= 3.12
FIGURES ?= out
GPU_TEST_SECONDS ?= 200
GPU_BENCHMARK_SECONDS ?= 340

BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(wildcard csrc/*)
GPU_PYTHON := $(if $(WHEELS),.venv-gpu,.venv)/bin/python
GPU_TESTS := tests/pipeline/test_gpu.py tests/kernels/test_triton.py
GPU_TEST_TOOLS := hypothesis pytest pytest-xdist

.PHONY: demo test test-engines test-full test-gpu wheels lint

demo: .venv/installed
	$(BIN)/octavo quantize $(MODEL) -o out/demo --overwrite
	$(BIN)/octavo run out/demo "What is the capital of France, and what is it known for?" --max-tokens 64

# Tiny models gain nothing from threads, so the cores take a file each. xdist would start the files with the fewest
# tests last, and those are the slowest.
test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 -m "gpu and not real_gpu" --pretend-gpu tests/pipeline/test_gpu.py

test-engines: .venv/installed-dev .venv-vllm/plugin
	$(BIN)/pytest -q -m "engines and not full"

test-full: .venv/installed-dev .venv-vllm/plugin .venv-makers/installed .venv-oldest/installed \
		.venv-converter/installed .venv-optimum/installed $(if $(LLAMA_CPP),,.llama-cpp)
	$(BIN)/pytest -q -m full

# The first line fails where the tests would only skip. Most of the tests' time is Triton's compiler, on the CPU.
# The time limits add up to nine minutes. The benchmark runs even if a test fails, and its most useful rows come first.
test-gpu: SHELL := bash
test-gpu: $(if $(WHEELS),.venv-gpu/installed,.venv/installed-dev)
	$(GPU_PYTHON) -c 'from octavo.util import devices; print(devices.describe(devices.choose("cuda")))'
	mkdir -p $(FIGURES)
	set -o pipefail; export HF_HUB_OFFLINE=1; \
	OMP_NUM_THREADS=1 timeout -s INT -k 10 $(GPU_TEST_SECONDS) \
		$(GPU_PYTHON) -u -m pytest -v -n auto --maxprocesses 14 -m gpu $(GPU_TESTS) | tee $(FIGURES)/gpu-tests.txt; \
	tests=$$?; \
	timeout -s INT -k 10 $(GPU_BENCHMARK_SECONDS) $(GPU_PYTHON) -u benchmarks/gpu.py | tee $(FIGURES)/gpu.md; \
	benchmark=$$?; \
	[ $$tests = 0 ] && [[ $$benchmark = 0 || $$benchmark = 124 ]]

# What `make test-gpu WHEELS=wheels` needs on a machine that has torch, transformers and Triton, but no network.
wheels: | .venv/created
	$(BIN)/pip wheel -q --no-deps -w wheels .
	$(BIN)/pip download -q --only-binary :all: --python-version $(WHEELS_PYTHON) -d wheels \
		matplotlib nanobind-backend pydantic rapidfuzz xxhash $(GPU_TEST_TOOLS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/created:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Octavo needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q "$(TORCH)"
	touch $@

.venv/installed: $(NATIVE) | .venv/created
	$(BIN)/pip install -q -e .
	touch $@

# Only the tests see torchao: transformers imports it wherever it is installed, which slows every command.
.venv/installed-dev: $(NATIVE) | .venv/created
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/judges torchao==0.18.0 \
		mlx==0.32.5 'mlx-cpu==0.32.5; sys_platform == "linux"' 'mlx-metal==0.32.5; sys_platform == "darwin"' mlx-lm==0.32.2
	touch .venv/installed $@

# The .pth file shows it the given Python's packages. --system-site-packages would not, if that Python is a venv's.
.venv-gpu/installed: $(wildcard $(WHEELS)/*.whl)
	$(PYTHON) -m venv --clear --without-pip .venv-gpu
	$(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")' \
		> "$$($(GPU_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/given.pth"
	$(GPU_PYTHON) -m pip install -q --no-deps --ignore-installed $(WHEELS)/octavo-*.whl
	$(GPU_PYTHON) -m pip install -q --no-index --find-links $(WHEELS) "octavo[gpu]" $(GPU_TEST_TOOLS)
	touch $@

.venv-vllm/installed: tests/engines/install-vllm tests/engines/vllm-pins.txt
	sh tests/engines/install-vllm "$(PYTHON)" .venv-vllm
	touch $@

.venv-vllm/plugin: .venv-vllm/installed $(NATIVE)
	.venv-vllm/bin/pip install -q -e .
	touch $@

# The other tools need an older transformers than Octavo's own tests use, and two releases of torchao cannot share a path.
.venv-makers/installed:
	$(PYTHON) -m venv .venv-makers
	.venv-makers/bin/pip install -q "$(TORCH)"
	.venv-makers/bin/pip install -q "$(TORCH)" llmcompressor==0.15.0 auto-round==0.16.1 msmodelslim==26.1.0 \
		nvidia-modelopt==0.49.0 sentence-transformers
	.venv-makers/bin/pip install -q --no-deps --target .venv-makers/old-torchao torchao==0.13.0
	touch $@

# Optimum, which sentence-transformers runs ONNX with, needs transformers 4. A test puts these ahead of .venv's own.
.venv-optimum/installed: | .venv/created
	$(BIN)/pip install -q --no-deps --upgrade --target .venv-optimum optimum-onnx==0.1.0 optimum==2.1.0 \
		sentence-transformers==5.7.0 transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2 datasets==3.6.0
	touch $@

# The lowest releases that pyproject.toml allows, under the other Python. The tests install a wheel into it.
.venv-oldest/installed:
	$(OTHER_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q torch==2.11.0 transformers==5.17.0 triton==3.6.0 \
		accelerate compressed-tensors gguf hypothesis pytest
	touch $@

.venv-converter/installed: tests/engines/install-converter | .venv/created
	sh tests/engines/install-converter $(BIN)/pip .venv-converter
	touch $@

# Without micromamba, set LLAMA_CPP to a folder of llama.cpp's programs.
.llama-cpp:
	micromamba create -q -y -p ./$@ -c conda-forge "llama.cpp=*=cpu*"
