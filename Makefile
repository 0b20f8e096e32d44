# Every target does its own set-up. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# `make lint` compiles with warnings as errors. With WERROR=ON the install has done that already.
WERROR ?=

BIN := $(CURDIR)/.venv/bin
SYSTEM_PATH := $(PATH)
export PATH := $(BIN):$(PATH)
# Tests start many processes, and without bytecode each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# Under `make --jobs`, Ninja would look for a job server that it cannot reach, and print an error.
unexport MAKEFLAGS

CORE_SOURCES := $(shell find csrc -name '*.h' -o -name '*.cpp')
CXX_SOURCES := $(CORE_SOURCES) $(shell find tests/native -name '*.h' -o -name '*.cpp')

BUILD_PACKAGES = import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], 'cmake', 'ninja')
DEV_PACKAGES = import tomllib; \
	extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
	print(*(p for name in ('plot', 'compressed-tensors', 'trl', 'eval', 'dev') for p in extras[name] if '[' not in p))

# $(call build,FOLDER,TARGETS,OPTIONS) builds in build/FOLDER, with warnings as errors.
build = "$(BIN)/cmake" -S . -B build/$(1) -G Ninja --log-level=WARNING \
	-DCMAKE_BUILD_TYPE=Release -DMICROSCALE_WERROR=ON $(3) && \
	"$(BIN)/cmake" --build build/$(1) --target $(2)

# $(call install_folder,PACKAGES) makes the target a folder of packages. It gets its name only when
# it is whole, so an interrupted install is not taken for a finished one.
install_folder = "$(BIN)/pip" install --quiet --no-deps --upgrade -t $@.part $(1) && mv $@.part $@

.PHONY: install demo test test-models models-table test-peers test-publishers test-variants \
	test-vllm test-triton test-gpu gpu-check lint strict-build build-emulated build-arm \
	build-sanitized build-variants llama-cpp dist format clean

install: .venv/installed

.venv/tools: pyproject.toml
	test -x "$(BIN)/pip" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet $$("$(BIN)/python" -c "$(BUILD_PACKAGES)")
	touch $@

# Python files are used where they lie. A change to the C++ or to a format installs again, which
# compiles only what changed, since build/local and the build's tools are kept.
.venv/product: .venv/tools CMakeLists.txt $(CORE_SOURCES) src/microscale/formats.py \
		csrc/generate_formats.py
	@echo "Compiling the kernels, which takes a few minutes."
	"$(BIN)/python" -m pip install --quiet "$(TORCH)" --editable . --no-build-isolation \
		--config-settings=build-dir=build/local \
		$(if $(WERROR),--config-settings=cmake.define.MICROSCALE_WERROR=$(WERROR))
	touch $@

# The tools for tests and lint, without compiling the kernels a second time.
.venv/installed: pyproject.toml | .venv/product
	"$(BIN)/python" -m pip install --quiet "$(TORCH)" $$("$(BIN)/python" -c "$(DEV_PACKAGES)")
	touch $@

demo: .venv/product
	"$(BIN)/microscale" run ibm-granite/granite-3.1-1b-a400m-instruct \
		"What is the capital of France?" --recipe mxfp4_moe

test: install
	OMP_WAIT_POLICY=passive "$(BIN)/pytest" -q -n auto --maxprocesses 8

# Every MoE architecture of the installed transformers, of which `make test` runs a sample.
test-models: install
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n auto --maxprocesses 8 --all-models tests/models/test_zoo.py

# The same checks, whose results replace the table in docs/models.md.
models-table: install
	"$(BIN)/python" tests/zoo_table.py

# The folders that ModelOpt, Quark and mlx-lm write. These come with only what their exporters
# import. Quark cannot be imported without its small C++ extension, which it compiles once.
PUBLISHERS := nvidia-modelopt==0.49.0 amd-quark==0.13 mlx==0.32.5 mlx-cpu==0.32.5 mlx-lm==0.32.2 \
	scipy==1.17.1 pulp==3.3.2 omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 nvidia-ml-py==13.620.70 \
	onnx==1.22.0 onnxslim==0.1.99 colorama==0.4.6 protobuf==7.37.1 sentencepiece==0.2.3
PUBLISHER_TESTS := $(patsubst %,tests/peers/test_%.py,modelopt quark mlx)
build/publishers: | install
	$(call install_folder,$(PUBLISHERS))
test-publishers: install build/publishers
	PYTHONPATH=build/publishers TORCH_EXTENSIONS_DIR=build/publishers/extensions HF_HUB_OFFLINE=1 \
		OMP_NUM_THREADS=1 "$(BIN)/pytest" -q $(PUBLISHER_TESTS)

# llama.cpp for this processor, without the parts that Python does not load. GCC 12 drops the stores
# that configure its AMX tiles, unless it gets these flags.
LLAMA_FLAGS := $(shell grep -qs amx_int8 /proc/cpuinfo && echo -fno-tree-dse -fno-dse)
LLAMA_OPTIONS := -DLLAVA_BUILD=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/tests/peers/llama_cpp.cmake
llama_settings = CXXFLAGS="$(LLAMA_FLAGS)" CMAKE_ARGS="$(LLAMA_OPTIONS) $(1)"
llama-cpp: install
	$(call llama_settings) "$(BIN)/python" -m pip install --quiet llama-cpp-python

# The tests' own llama.cpp compiles in half the time, and is too slow to be a baseline. So it stays
# out of .venv, and out of pip's cache, which would give it to the next install.
build/llama-cpp: | install
	$(call llama_settings,-DONLY_FOR_TESTS=ON) \
		$(call install_folder,--no-cache-dir llama-cpp-python diskcache)

# Our GGUF files in the real llama.cpp; and our plug-in in the real verl, which pins an older
# transformers and so comes without its own list.
VERL := verl==0.9.1 tensordict==0.10.0 ray pyvers orjson codetiming msgpack protobuf zipp \
	hydra-core==1.3.2 omegaconf==2.3.0 antlr4-python3-runtime==4.9.3 importlib_metadata cachetools
build/verl: | install
	$(call install_folder,$(VERL))
test-peers: install build/llama-cpp build/verl test-publishers
	PYTHONPATH=build/llama-cpp:build/verl "$(BIN)/pytest" -q tests/peers \
		$(PUBLISHER_TESTS:%=--ignore=%)

# vLLM pins other releases of our own dependencies, so it gets an environment over .venv. Its list
# of requirements ends with the GPU's, from torch on. xgrammar would bring Triton.
VLLM_PYTHON := build/vllm/bin/python
VLLM_PACKAGES = import importlib.metadata as m, itertools as i; \
	common = i.takewhile(lambda p: not p.startswith('torch=='), m.requires('vllm')); \
	print(*(p for p in common if not p.startswith('xgrammar')), sep='\n')
site_packages = $$($(1) -c "import sysconfig; print(sysconfig.get_path('purelib'))")
build/vllm/installed: | install
	"$(BIN)/python" -m venv --clear --without-pip build/vllm
	echo "import site; site.addsitedir('$(call site_packages,"$(BIN)/python")')" \
		>"$(call site_packages,$(VLLM_PYTHON))/base.pth"
	$(VLLM_PYTHON) -m pip install -q --no-compile --no-deps vllm==0.36.0 xgrammar==0.2.9 \
		apache-tvm-ffi==0.1.16
	$(VLLM_PYTHON) -c "$(VLLM_PACKAGES)" >build/vllm/requirements.txt
	$(VLLM_PYTHON) -m pip install -q --no-compile --no-warn-conflicts -r build/vllm/requirements.txt
	touch $@

# The plug-in and our folders in the real vLLM, and verl sampling through it. Where the system
# allows it, this runs with no network but loopback.
ISOLATED = $(shell unshare --map-root-user --net true 2>/dev/null && echo unshare --map-root-user --net)
test-vllm: build/vllm/installed build/verl build/triton-newest
	PYTHONPATH=tests:tests/in_vllm:tests/in_vllm/platform:build/verl \
		OMP_NUM_THREADS=1 $(ISOLATED) $(VLLM_PYTHON) -m pytest -q -n 2 tests/in_vllm

# The conformance tests on the variants that an x86-64 Linux machine may be unable to load, and
# under sanitizers. Needs Debian's qemu-user, g++-aarch64-linux-gnu and libsimde-dev.
# NEON is compiled as it ships. The other two never ship, and take flags that compile sooner.
quick_build = $(call build,$(1),core_server,-DCMAKE_UNITY_BUILD=ON \
	"-DCMAKE_CXX_FLAGS_RELEASE=$(2)" $(3))
build-emulated: .venv/tools
	$(call quick_build,emulated,-O1,-DMICROSCALE_EMULATE_AVX512=ON \
		"-DMICROSCALE_ISAS=avx512bw;avx512;avx512_vbmi;avx512_bf16;amx")
build-arm: .venv/tools
	$(call build,arm,core_server,-DMICROSCALE_ISAS=neon -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
SANITIZERS := -fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all
build-sanitized: .venv/tools
	$(call quick_build,sanitized,-Og -g1 $(SANITIZERS),-DMICROSCALE_ISAS=avx2)
build-variants: build-sanitized build-arm build-emulated
test-variants: strict-build build-variants
	OMP_WAIT_POLICY=passive "$(BIN)/pytest" -q -n auto --on foreign

# The GPU kernels without a GPU, in Triton's interpreter and compiled: for five GPUs by the newest
# Triton, and for Hopper and Blackwell by our oldest, whose interpreter needs NumPy under 2.4.
interpret = PYTHONPATH=build/triton-$(1) TRITON_INTERPRET=1 OMP_NUM_THREADS=1 \
	"$(BIN)/pytest" -q -n auto --on triton
build/triton-newest: | install
	$(call install_folder,triton)
build/triton-oldest: | install
	$(call install_folder,triton==3.6.0 "numpy<2.4")
test-triton: install build/triton-newest build/triton-oldest
	$(call interpret,newest) -k "not test_conformance or aligned or engine"
	$(call interpret,oldest) tests/gpu/test_compiled.py tests/gpu/test_ptx.py tests/backends \
		tests/gpu/test_compiled_primitives.py -k "not (sm_80 or sm_100 or gfx950)"

# Whole models on a real GPU, which CI does not have. TORCH must name a build for it.
test-gpu: install
	OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n auto --maxprocesses 8 tests/on_gpu

# With the Python and packages that the machine has: nothing is installed or downloaded.
# ONLY="moe model" picks parts.
gpu-check:
	PATH="$(SYSTEM_PATH)" PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) -m microscale.bench.gpu_check \
		"$(or $(OUT),build)/gpu-check.json" $(if $(ONLY),--only $(ONLY))

strict-build: install
	$(call build,local,_core core_server)

lint: strict-build
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache --no-logo
	"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)

# A source package, and a wheel built from it, in dist/.
dist: install
	"$(BIN)/python" -m build

format: install
	"$(BIN)/ruff" format .
	"$(BIN)/clang-format" -i $(CXX_SOURCES)

clean:
	rm -rf .venv build dist
