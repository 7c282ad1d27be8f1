# Every target does its own set-up, in a local virtual environment.
PYTHON ?= python3
MXNET ?= cpu
VENV ?= .venv
BIN := $(VENV)/bin
COMPILED := estimator estimator/data estimator/_step
SOURCES := setup.py pyproject.toml $(wildcard $(COMPILED:=/*.pyx) estimator/_native/*.pxi estimator/_native/*.h)
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis
# From Python 3.13 on the extras leave MXNet out, since it asks for a numpy that has no wheel there.
ADD_MXNET := $(BIN)/python -m pip install -q --no-deps $(patsubst %-cpu,%,mxnet-$(MXNET))==1.9.1
NEW_VENV := $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 9) and \
  "This needs Python 3.9 or later, and $(PYTHON) is %d.%d. Name another, as in: make PYTHON=python3.12" \
  % sys.version_info[:2])' && $(PYTHON) -m venv
ON_MOCK_GPUS := MOCK_CUDA_DEVICES=4 MXNET_GPU_MEM_POOL_TYPE=Unpooled $(CURDIR)/tests/cuda/run

.PHONY: demo demo-gpus docs test compat test-cuda test-cuda-counts test-cuda-values mock-cuda lint bench bench-gpu-step sanitize kills random-runs test-horovod test-gluoncv onnx-models matrix install-check dist wheels clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

# Needs Debian's dataset-fashion-mnist, or ARGS with the folder of the four idx files.
demo-gpus:
	MOCK_CUDA_COMPUTE=1 MOCK_CUDA_DEVICES=4 tests/cuda/run python examples/fashion_mnist.py --compare $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -q $(ARGS)

# The tests and doc examples of the releases in tests/compat/releases.toml, on the present package.
compat: $(VENV)/.dev
	$(BIN)/python tests/compat/run.py -n 2 --dist loadgroup -q $(ARGS)

# MXNet's CUDA build, which is 500 MB, on the mock in tests/cuda. It gets its own environment.
test-cuda: test-cuda-counts test-cuda-values

test-cuda-counts:
	$(ON_MOCK_GPUS) python -m pytest -n 2 -q -m "mock and not operators" $(ARGS)

test-cuda-values:
	MOCK_CUDA_COMPUTE=1 $(ON_MOCK_GPUS) python -m pytest -n 2 -q -m "gpu or (mock and operators)" $(ARGS)

mock-cuda: .venv-cuda/.built .venv-cuda/mock/libmock_computing.so

.venv-cuda/.mxnet:
	@$(NEW_VENV) .venv-cuda
	.venv-cuda/bin/python -m pip install -q \
	  "mxnet-cu117==1.9.1; python_version < '3.13'" "numpy<1.24; python_version < '3.12'"
	.venv-cuda/bin/python -m pip install -q --no-deps mxnet-cu117==1.9.1
	touch $@

.venv-cuda/.built: .venv-cuda/.mxnet $(SOURCES)
	.venv-cuda/bin/python -m pip install -q -e ".[all]" $(TEST_TOOLS) tensorboard nvidia-cuda-nvrtc-cu11==11.8.89
	touch $@

.venv-cuda/mock/libmock_computing.so: .venv-cuda/.mxnet $(wildcard tests/cuda/mock/*.* tests/cuda/mock/*/*.* tests/cuda/mock/build_kernel) | .venv-cuda/.built
	.venv-cuda/bin/python tests/cuda/mock/build.py $(@D)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The manual, as a site in build/site. A broken link or docstring fails it.
docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/fit.py $(ARGS)
	$(BIN)/python benchmarks/module.py $(ARGS)
	$(BIN)/python benchmarks/images.py $(ARGS)
	$(BIN)/python benchmarks/peers.py --chart docs/images/runs.png $(ARGS)
	$(BIN)/python benchmarks/checkpoint.py $(ARGS)
	$(BIN)/python examples/launch_local.py 2 benchmarks/workers.py dist_sync
	$(BIN)/python benchmarks/metrics.py --chart docs/images/metrics.png $(ARGS)

bench-gpu-step:
	MOCK_CUDA_DEVICES=8 tests/cuda/run python benchmarks/gpu_step.py $(ARGS)

# The kernels' tests, on a copy of the package built with AddressSanitizer and UBSan: first the C
# kernels, then the CUDA kernels' host build on the mock GPUs.
SANITIZERS := -g -fsanitize=address,undefined -fsanitize=float-cast-overflow -fno-sanitize-recover=all
SANITIZED := env LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 MOCK_CUDA_CXXFLAGS="$(SANITIZERS)"

sanitize: $(VENV)/.dev mock-cuda
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r estimator tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && rm -f $(COMPILED:=/*.so) && \
	  CFLAGS="$(SANITIZERS)" $(abspath $(BIN))/python setup.py -q build_ext --inplace
	cd build/sanitize && $(SANITIZED) \
	  $(abspath $(BIN))/python -m pytest -q -s tests/metrics tests/data/test_image_batches.py tests/data/test_pixels.py \
	  tests/step/test_update_kernels.py tests/step/test_whole_step.py -k "not memory_is_flat" $(ARGS)
	cd build/sanitize && $(ON_MOCK_GPUS) $(SANITIZED) \
	  python -m pytest -n 2 -q -s --timeout 900 -m "gpu and not operators" tests/metrics tests/cuda $(ARGS)

kills: $(VENV)/.dev
	KILLS=200 $(BIN)/python -m pytest -q -s --timeout 0 tests/checkpoints/test_kills.py -k random

random-runs: $(VENV)/.dev
	RANDOM_RUNS=$${RANDOM_RUNS:-2000} $(BIN)/python -m pytest -n 2 -q tests/test_random_runs.py $(ARGS)

# Horovod needs CMake and a C++ compiler, and takes minutes to build. It gets its own environment.
test-horovod: .venv-horovod/.built
	ENGINE=horovod .venv-horovod/bin/python -m pytest -q tests/distributed $(ARGS)

.venv-horovod/.horovod:
	@$(NEW_VENV) .venv-horovod
	.venv-horovod/bin/python -m pip install -q mxnet==1.9.1 numpy==1.23.5 "setuptools<70" wheel packaging
	HOROVOD_WITH_MXNET=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_PYTORCH=1 \
	  HOROVOD_WITHOUT_TENSORFLOW=1 \
	  .venv-horovod/bin/python -m pip install -q --no-build-isolation horovod==0.28.1
	touch $@

.venv-horovod/.built: .venv-horovod/.horovod $(SOURCES)
	.venv-horovod/bin/python -m pip install -q -e ".[cpu]" $(TEST_TOOLS) scikit-learn
	touch $@

# GluonCV is written for an older numpy, and brings OpenCV. It gets its own environment.
test-gluoncv: .venv-gluoncv/.built
	.venv-gluoncv/bin/python -c "import gluoncv.model_zoo"
	.venv-gluoncv/bin/python -m pytest -q tests/gluoncv $(ARGS)

# Exports a net of every family of the model zoo, GluonCV's and a BERT, and compares their outputs.
onnx-models: .venv-gluoncv/.built
	.venv-gluoncv/bin/python benchmarks/onnx_models.py $(ARGS)

# It asks for the OpenCV that needs a display's libraries, so its dependencies are listed here.
.venv-gluoncv/.gluoncv:
	@$(NEW_VENV) .venv-gluoncv
	.venv-gluoncv/bin/python -m pip install -q mxnet==1.9.1 numpy==1.23.5 "opencv-python-headless<4.10" \
	  autocfg matplotlib pandas pillow portalocker pyyaml scipy tqdm yacs
	.venv-gluoncv/bin/python -m pip install -q --no-deps gluoncv==0.10.5.post0
	touch $@

.venv-gluoncv/.built: .venv-gluoncv/.gluoncv $(SOURCES)
	.venv-gluoncv/bin/python -m pip install -q -e ".[cpu]" $(TEST_TOOLS) numpy==1.23.5 onnx onnxruntime
	touch $@

matrix: dist
	tests/matrix.sh

wheels: $(VENV)/.dev
	$(BIN)/python -m pip install -q cibuildwheel
	$(BIN)/python -m cibuildwheel --platform linux

dist: $(VENV)/.dev
	rm -rf dist && $(BIN)/python -m build

# The example, run outside the checkout from a wheel, an sdist and a git URL.
install-check: dist
	tests/install_check.sh $(PYTHON)

clean:
	rm -rf .venv* build dist checkpoints *.egg-info $(COMPILED:=/*.so)

$(BIN)/python:
	@$(NEW_VENV) $(VENV)

$(VENV)/.demo: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(MXNET)]" scikit-learn
	$(ADD_MXNET)
	touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$(MXNET),dev]"
	$(ADD_MXNET)
	touch $@ $(VENV)/.demo
