PYTHON ?= python3
PYTEST_FLAGS ?=
# GPUs and the newest JAX need a newer Python than 3.11.
NEWEST_PYTHON ?= python3.12
# cuda13-local is smaller, where CUDA 13 is installed.
CUDA_EXTRA ?= cuda13
OLDEST_GPU_JAX = 0.11.2
# The tests' references for draft heads. Their models need nothing beyond the dev extra, and their own requirements
# would bring in training stacks and other versions of torch.
HEAD_PACKAGES = dflash==0.1.0 specforge==0.2.0 speculators==0.9.0
# libtpu can ask a cloud metadata address about its host. It is told not to, and gets no network either.
# Without root, use "unshare -rn".
ISOLATE ?= unshare -n
OFFLINE = JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 $(ISOLATE)
ON_NEWEST = $(OFFLINE) .venv-newest/bin/pytest --numprocesses=2 --dist=loadgroup $(PYTEST_FLAGS)
ON_OLDEST = $(subst newest,oldest,$(ON_NEWEST))
ON_CPU = .venv/bin/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS)

.PHONY: demo test test-all test-newest test-real-weights test-gpu test-gpu-compiler test-oldest-gpu-jax test-tpu-compiler lint proto

demo: .venv-demo/installed
	.venv-demo/bin/python -m benchmarks.speedup --show --num-prompts 3

test: .venv/installed
	$(ON_CPU) -m 'not slow and not real_weights'

test-all: test
	$(ON_CPU) -m 'slow and not real_weights'

test-real-weights: .venv/installed
	.venv/bin/pytest --full-compile tests/spectre_jax/test_real_weights.py $(PYTEST_FLAGS)

test-gpu: .venv-gpu/installed
	.venv-gpu/bin/pytest --gpu --numprocesses=4 tests/gpu tests/kernels_pallas $(PYTEST_FLAGS)

# The quick tests, and all that run a kernel. Only this JAX can interpret a GPU's.
test-newest: .venv-newest/installed
	.venv-newest/bin/pytest --numprocesses=2 --dist=loadfile $(PYTEST_FLAGS) -m 'not slow and not real_weights'
	$(ON_NEWEST) -m 'slow and gpu_kernel'
	$(ON_NEWEST) -m 'slow and not gpu_kernel' -k tpu tests/kernels_pallas tests/spectre_jax/platform/test_tpu_kernels.py

# Mosaic GPU compiles for the first generation of cards that a process names, so each has a run of its own.
test-gpu-compiler: .venv-newest/installed
	$(ON_NEWEST) tests/compilers -m 'not libtpu' -k 'not a100 and not b200'
	$(ON_NEWEST) tests/compilers -k a100
	$(ON_NEWEST) tests/compilers -k b200

test-oldest-gpu-jax: .venv-oldest/installed
	for card in a100 h100 b200; do $(ON_OLDEST) tests/compilers/test_cards.py -k "$$card and not int8" || exit; done

test-tpu-compiler: .venv-newest/libtpu
	$(ON_NEWEST) tests/compilers -m libtpu

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

proto: .venv/installed
	.venv/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. --grpc_python_out=. spectre_jax/transport/*.proto

.venv-demo/installed: PACKAGES = .
.venv/installed: PACKAGES = '.[dev]'
.venv-gpu/installed: PACKAGES = '.[dev,cuda]'
.venv-newest/installed: PACKAGES = '.[dev]' 'jax[$(CUDA_EXTRA)]'
.venv-oldest/installed: PACKAGES = '.[test]' 'jax[$(CUDA_EXTRA)]==$(OLDEST_GPU_JAX)'
.venv/installed .venv-gpu/installed .venv-newest/installed: WITHOUT_DEPENDENCIES = $(HEAD_PACKAGES)
.venv-gpu/installed .venv-newest/installed .venv-oldest/installed: override PYTHON = $(NEWEST_PYTHON)
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --no-compile --editable $(PACKAGES)
	$(if $(WITHOUT_DEPENDENCIES),$*/bin/pip install --quiet --no-deps $(WITHOUT_DEPENDENCIES))
	touch $@

.venv-newest/libtpu: .venv-newest/installed
	.venv-newest/bin/pip install --quiet --editable '.[tpu]'
	touch $@
