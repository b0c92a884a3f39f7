# Every target sets up what it needs. To build against a torch or libtorch that you already have:
#   make demo LIBTORCH=/path/to/libtorch

PYTHON ?= python3
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

# Set-up records the choice in the .libtorch link, so that plain cargo shares make's build.
unexport LIBTORCH
export FASHION_MNIST

# One profile for everything, since tch's C++ is compiled again for each.
CARGO_FLAGS = --release --locked --workspace
SETUP = $(PYTHON) scripts/setup.py --libtorch "$(LIBTORCH)"

PYTEST_FLAGS = --quiet --numprocesses auto --maxprocesses 4 --dist loadscope

.PHONY: build demo wheel check test test-rust test-wheel test-torch-2.1 test-long test-kills test-fine-tuning \
	test-stock-configs sweep-configs test-gpu-bundle compare bench gpu-bundle docs lint lint-quickly setup compile python
.NOTPARALLEL:

build: setup compile
	@$(PYTHON) scripts/package.py

python:
	@command -v $(PYTHON) >/dev/null || { echo "error: $(PYTHON) is missing: install Python 3" >&2; exit 1; }

setup: python
	@$(SETUP) --venv

compile: python
	@$(SETUP)
	@echo "==> Building target/release/isotrain (the first time, about 12 minutes on 2 cores)" >&2
	@cargo build $(CARGO_FLAGS)

demo: compile
	@echo "==> Training LeNet on the bundled Fashion-MNIST sample, on 2 ranks (a few seconds)" >&2
	target/release/isotrain train recipes/fashion-mnist.toml --nproc 2

wheel: python
	@$(PYTHON) scripts/portable_wheel.py --glibc "$(GLIBC)"

# Tests that need outside data, programs or rights are marked as ignored, and run by name if they can.
WITH_DATA = $(if $(ISOTRAIN_TEST_DATA),with_test_data) \
	$(if $(shell command -v chromium),with_chromium) $(if $(shell command -v mpirun.openmpi),with_open_mpi) \
	$(if $(shell command -v mpiexec.mpich),with_mpich) $(shell unshare --net ip link 2>&1 | grep -q lo: && echo with_namespaces) \
	$(if $(wildcard .libtorch/lib/libtorch_cuda.so),with_cuda_build)

check: lint-quickly build
	cargo test $(CARGO_FLAGS) --quiet --lib
	.venv/bin/python -m pytest $(PYTEST_FLAGS) -m "not slow"

test: test-rust test-wheel

test-rust: build
	@echo "==> Building and running the Rust tests" >&2
	cargo test $(CARGO_FLAGS)
	$(if $(strip $(WITH_DATA)),cargo test $(CARGO_FLAGS) --tests -- --ignored $(WITH_DATA))
ifneq ($(ISOTRAIN_TEST_DATA),)
	@if target/release/isotrain weights fetch hf:timm/resnet18.a1_in1k; then \
		cargo test $(CARGO_FLAGS) --tests -- --ignored with_pretrained; \
	else echo "==> Skipping the tests that need pretrained weights" >&2; fi
endif

test-wheel: build wheel
	$(PYTHON) scripts/try_wheel.py .venv/bin/python $(PYTEST_FLAGS) -m "not long"

test-torch-2.1: wheel
	$(PYTHON) scripts/try_wheel.py torch-2.1 $(PYTEST_FLAGS) -m "not long" $(TORCH_2_1_FLAGS)

test-long: build wheel
	cargo test $(CARGO_FLAGS) --tests -- --ignored at_length $(if $(ISOTRAIN_TEST_DATA),,--skip real_)
	$(PYTHON) scripts/try_wheel.py .venv/bin/python $(PYTEST_FLAGS) -m long
	$(PYTHON) scripts/try_wheel.py torch-2.1 $(PYTEST_FLAGS) -m long -k "not test_examples"

test-kills: build
	cargo test $(CARGO_FLAGS) --test command -- --ignored --nocapture many_kills
	ISOTRAIN_TEST_KILLS=1 .venv/bin/python -m pytest --quiet --capture=no tests/python/test_elastic.py -k many_kills

test-fine-tuning: build
	target/release/isotrain weights fetch hf:timm/resnet18.a1_in1k
	cargo test $(CARGO_FLAGS) --test command -- --ignored --nocapture fine_tuning

test-stock-configs: wheel
	ISOTRAIN_TEST_ALL_CONFIGS=1 $(PYTHON) scripts/try_wheel.py torch-2.1 --quiet --numprocesses 2 \
		tests/python/test_stock_configs.py

sweep-configs: build
	PYTHONPATH=python "$$($(PYTHON) scripts/openmmlab_environment.py)" tests/python/jobs/sweep.py

test-gpu-bundle: build gpu-bundle
	PYTHON=.venv/bin/python target/gpu-bundle/run --cpu library:: ascend runs_ahead

BASE ?= HEAD
compare: build
	$(PYTHON) scripts/compare_builds.py $(BASE)

bench: build
	@echo "==> Benchmarking beside PyTorch (about two hours; run nothing else meanwhile)" >&2
	.venv/bin/python bench/compare.py $(BENCH_FLAGS)

gpu-bundle: python
	@$(if $(TORCH),,$(SETUP) &&) $(PYTHON) scripts/gpu_bundle.py --torch "$(TORCH)"

lint-quickly: setup
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# It fails on a link to a missing page or heading, and on a docstring that names a wrong argument.
docs: setup
	rm -rf target/manual && mkdir -p target/manual/pages
	tar -cf - *.md LICENSE-* docs examples/python/*.py examples/src data/README.md scripts/train.sbatch \
		crates/torch/src/nccl.cpp tests/device | tar -xf - -C target/manual/pages
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build
	@echo "==> The manual is at target/manual/site/index.html" >&2

lint: lint-quickly docs
	RUSTDOCFLAGS="-D warnings" cargo doc $(CARGO_FLAGS) --no-deps
