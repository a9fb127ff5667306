# The front door. CMake does the building; these targets first install whatever it needs.

PREFIX ?= $(HOME)/.local/pullback
PYTHON ?= python3
WERROR ?= OFF
KERNELS ?= 0
PEER ?=

# Through the environment, the shell sees a path as one word whatever it contains.
export PREFIX
# Lets ccache share results between checkouts in different folders.
export CCACHE_BASEDIR ?= $(CURDIR)

VENV := .venv/bin
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DPULLBACK_WERROR=$(WERROR)
DUMP_PTX := PULLBACK_SIMULATOR_DUMP="$$PWD/build/ptx"
WITH_KERNELS := $(filter-out 0 OFF off no,$(KERNELS))
ON_CPP_FILES := find include src python bench examples tests \( -name '*.h' -o -name '*.cc' \) -print0 | xargs -0

.PHONY: help demo test bench lint format install wheel clean build configure development-packages lint-packages
.PHONY: test-wheel test-old-cpu test-arm test-sanitizers test-ptx test-planted-faults cuda-simulator gpu-bundle
.NOTPARALLEL:

help:
	@echo "make demo      recover a cloth's stiffness by gradient descent, then run an aclnn program"
	@echo "make test      run the C++ and Python tests"
	@echo "make bench     time the operators, the simulators and the PyTorch layers against their peers"
	@echo "make lint      check formatting, lint and types"
	@echo "make format    reformat the code"
	@echo "make install   install the libraries and the pullback command in PREFIX ($$PREFIX)"
	@echo "               with KERNELS=1, also the library for kernels in C++, which needs LLVM"
	@echo "make wheel     build a wheel in dist/ whose user needs no LLVM or compiler"
	@echo "make clean     remove what was built"
	@echo "CONTRIBUTING.md describes test-wheel, test-old-cpu, test-ptx, test-planted-faults, test-arm,"
	@echo "test-sanitizers, cuda-simulator and gpu-bundle."

demo: configure
	cmake --build build --target pullback_python modulate_gradient
	$(VENV)/python examples/cloth.py --output build/cloth.png
	build/examples/aclnn/modulate_gradient

test: build .venv/has-test
	@scripts/install-packages.sh drawing
	rm -rf build/ptx
	PULLBACK_CACHE_DIR= $(DUMP_PTX) ctest --test-dir build --parallel "$$(nproc)" --output-on-failure --no-tests=error --progress --timeout 600
	PULLBACK_BUILD_DIR="$$PWD/build" $(DUMP_PTX) $(VENV)/python -m pytest --numprocesses=logical --dist=worksteal

# Checks what `make test` has left, or else what the GPU's own tests give.
test-ptx: build .venv/has-test .venv/has-test-ptx
	[ -d build/ptx ] || $(DUMP_PTX) $(VENV)/python -m pytest python/tests/test_gpu_*.py
	$(VENV)/python scripts/check-ptx.py build $(if $(ALL),--all)

test-planted-faults: configure .venv/has-test
	WERROR=$(WERROR) $(VENV)/python scripts/plant-faults.py

test-wheel: wheel cuda-simulator .venv/has-test-wheel
	$(VENV)/python -m pytest tests/wheel_checks.py

test-old-cpu: build
	scripts/test-old-cpu.sh

test-arm:
	scripts/test-arm.sh

test-sanitizers:
	scripts/test-sanitizers.sh

# Has a build folder of its own, so that it needs neither Python nor LLVM, and leaves build's configuration alone.
cuda-simulator:
	@scripts/install-packages.sh libraries
	$(CONFIGURE) -B build-simulator -DPULLBACK_BUILD_CUDA_SIMULATOR=ON -DPULLBACK_BUILD_COMPILER=OFF -DPULLBACK_BUILD_ACL=OFF
	cmake --build build-simulator --target pullback_cuda_simulator
	install -D build-simulator/cuda-simulator/libcuda.so.1 build/cuda-simulator/libcuda.so.1

bench: configure .venv/has-test .venv/has-bench
	cmake --build build --target pullback_python pullback_bench_operators pullback_command
	build/bench/pullback_bench_operators --json build/bench-operators.json
	$(VENV)/python bench/kernels --json build/bench-kernels.json
	$(VENV)/python bench/long_tape.py --json build/bench-long-tape.json
	$(VENV)/python bench/hessian_product.py --json build/bench-hessian-product.json
	$(VENV)/python bench/implicit_cloth.py --json build/bench-implicit-cloth.json
	$(VENV)/python bench/sparse_mpm.py --json build/bench-sparse.json
	$(VENV)/python bench/compile_time.py
	$(VENV)/python bench/debug_mode.py
	xvfb-run -a $(VENV)/python bench/drawing.py --json build/bench-drawing.json
	$(VENV)/python bench/forces.py
	$(VENV)/python bench/decompositions.py
	$(VENV)/python bench/shapes.py --json build/bench-shapes.json
	$(VENV)/python bench/checking.py --json build/bench-checking.json
	$(VENV)/python bench/pytorch/layers.py --json build/bench-pytorch-layers.json
	$(VENV)/python bench/pytorch/operators.py --json build/bench-pytorch-operators.json
	$(VENV)/python bench/plot_operators.py build/bench-operators.json build/bench-pytorch-operators.json build/operators.png

lint: lint-packages configure .venv/has-test .venv/has-lint
	$(ON_CPP_FILES) clang-format-19 --dry-run --Werror
	$(VENV)/ruff format --check
	$(VENV)/ruff check
	$(VENV)/mypy
	$(VENV)/python scripts/check_layers.py
	$(VENV)/python scripts/tidy.py build

format: lint-packages development-packages .venv/has-lint
	$(ON_CPP_FILES) clang-format-19 -i
	$(VENV)/ruff check --select I --fix
	$(VENV)/ruff format

# Has a build folder of its own, so that it needs no Python, and LLVM only for KERNELS=1.
install:
	@scripts/install-packages.sh libraries $(if $(WITH_KERNELS),compiler)
	$(CONFIGURE) -B build-install -DPULLBACK_BUILD_COMPILER=$(if $(WITH_KERNELS),ON,OFF)
	cmake --build build-install
	case "$$PREFIX" in "~/"*) PREFIX="$$HOME/$${PREFIX#??}" ;; esac; \
	cmake --install build-install --component sdk --prefix "$$(realpath -ms -- "$$PREFIX")"

wheel: development-packages .venv/has-wheel
	WERROR=$(WERROR) scripts/build-wheel.sh

gpu-bundle: development-packages
	WERROR=$(WERROR) scripts/build-gpu-bundle.sh $(PEER)

clean:
	rm -rf build build-*/ dist python/pullback/*.so

build: configure
	cmake --build build

configure: development-packages .venv/has-dev
	$(CONFIGURE) -B build -DPULLBACK_BUILD_TESTS=ON -DPULLBACK_BUILD_BENCHMARKS=ON -DPULLBACK_BUILD_PYTHON=ON \
	  -DPython_EXECUTABLE="$$PWD/$(VENV)/python"

development-packages:
	@scripts/install-packages.sh libraries compiler development

lint-packages:
	@scripts/install-packages.sh lint

# One file for each of pyproject.toml's dependency groups records that it is installed.
.venv/has-%: pyproject.toml
	@scripts/install-python-group.sh "$(PYTHON)" $*
	@touch $@
