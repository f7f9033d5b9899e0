# Each target builds the environment it needs. Pick the interpreter with PYTHON=python3.13, and
# a jax version with JAX=0.10.2; every such pair has its own environment. `make test-all` takes hours.
PYTHON ?= python3
JAX ?=
ARGS ?=
OLDEST_PYTHON ?= python3.11

VENV := .venv-$(shell $(PYTHON) -c "import sys; print('%d.%d' % sys.version_info[:2])")$(if $(JAX),-jax$(JAX))
CUDA_VENV := $(VENV)-cuda
RUN := $(VENV)/bin/python
PIN := $(if $(JAX),==$(JAX))
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check
PARALLEL := -n auto --maxprocesses 8 --dist worksteal --durations=50
PYTEST := $(RUN) -m pytest $(PARALLEL)

# The tests install libtpu for its compiler, which must not look for a device or a cloud.
export TPU_SKIP_MDS_QUERY := 1
export JAX_PLATFORMS ?= cpu

.PHONY: demo test-env cuda-env test test-ci test-version test-optimised test-cuda test-all release-check lint docs wheel bench gpu-check clean

demo: $(VENV)/core
	$(RUN) examples/robertson.py

# These only build an environment, so that CI can build two at a time.
test-env: $(VENV)/test
cuda-env: $(CUDA_VENV)/ready

test: $(VENV)/test $(VENV)/libtpu
	$(PYTEST) -m "not thorough and not exhaustive" $(ARGS)

test-ci: $(VENV)/test $(VENV)/libtpu
	$(PYTEST) -m "not exhaustive" $(ARGS)

# The tests of what differs between versions of jax, and one solve for each family.
test-version: $(VENV)/test $(VENV)/libtpu
	$(PYTEST) -m "not exhaustive" @tests/version_sensitive.txt $(ARGS)

# Elsewhere solves take the compiled route, and XLA compiles without its optimiser. Here the tests
# that rounding could upset run on XLA, which is a TPU's route, and with the optimiser.
test-optimised: $(VENV)/test $(VENV)/libtpu
	ISOCLINE_NATIVE=0 ISOCLINE_TEST_OPTIMISED=1 \
		$(PYTEST) -m "not exhaustive" @tests/rounding_sensitive.txt $(ARGS)

# The CUDA compiler may need an older jax than the other tests, so it has its own environment.
test-cuda: $(CUDA_VENV)/ready
	ISOCLINE_REQUIRE_CUDA_COMPILER=1 $(CUDA_VENV)/bin/python -m pytest $(PARALLEL) \
		-m "not exhaustive" tests/portability/test_backends.py::test_the_cuda_compiler_accepts \
		tests/portability/test_cuda.py $(ARGS)

test-all: $(VENV)/test $(VENV)/examples $(VENV)/libtpu
	$(PYTEST) $(ARGS)

release-check:
	$(MAKE) test-all
	$(MAKE) test-cuda ARGS="-m 'exhaustive or not exhaustive'"
	$(MAKE) test-all PYTHON=$(OLDEST_PYTHON) JAX=0.10.2

lint: $(VENV)/lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m pyright --pythonpath $(RUN)

docs: $(VENV)/docs
	$(RUN) -m mkdocs build

wheel:
	$(PYTHON) tools/check_wheel.py

bench: $(VENV)/bench $(VENV)/libtpu
	$(RUN) -m benchmarks $(ARGS)

# On a machine with a GPU, and so with `PYTHON`'s own packages: jax for CUDA, and the extra `test`.
gpu-check: export JAX_PLATFORMS := cuda,cpu
gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu-check:
	ISOCLINE_TEST_PLATFORM=cuda,cpu ISOCLINE_TEST_OPTIMISED=1 $(PYTHON) -m pytest -n auto \
		--maxprocesses 12 -m "not exhaustive" tests/native/test_threads.py \
		tests/system/test_states.py @tests/rounding_sensitive.txt
	$(PYTHON) -m benchmarks.gpu

clean:
	rm -rf .venv-* .cache build

$(VENV)/core: pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Isocline needs Python 3.11 or later: try make PYTHON=python3.11')"
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -e . "jax$(PIN)"
	@touch $@

$(VENV)/test $(VENV)/examples $(VENV)/lint $(VENV)/docs $(VENV)/bench: $(VENV)/core
	$(INSTALL) -e ".[$(@F)]" "jax$(PIN)"
	@touch $@

$(CUDA_VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		-e ".[cuda-compiler,sbml]" "jax$(PIN)" "pytest>=8.2" pytest-xdist optax
	@touch $@

$(VENV)/libtpu: $(VENV)/core
	$(INSTALL) "jax[tpu]==$$($(RUN) -c 'import jax; print(jax.__version__)')" && touch $@ \
		|| echo "libtpu cannot be installed here, so programs are only lowered for TPU, not compiled."
