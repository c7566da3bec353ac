# Every target sets up what it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
CORPUS ?= ../shared/corpus
# Any release with a wheel for Python 3.9: from tflite-2.7.0 to litert-2.1.0.
OLD_RUNTIMES ?= tflite-2.9.1 tflite-2.14.0 litert-1.4.0

QUICK_TESTS := $(addprefix tests/,model numerics formats transforms data evaluation solvers workloads \
	search/test_allocator.py search/test_default.py quantizer/test_modes.py test_stored.py)

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
OLD_PYTHON := build/runtimes/python/bin/python
OLD_INSTALL := $(OLD_PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --no-deps
VULKAN := $(CURDIR)/build/runtimes/vulkan
# It needs Debian 12. With ARM= the tests on emulated Arm are skipped.
ARM ?= build/runtimes/arm/wheels
# Unoptimized shaders compile three times as fast.
ON_LAVAPIPE := LD_LIBRARY_PATH="$(VULKAN)/loader" VK_DRIVER_FILES="$(VULKAN)/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json" \
	GALLIVM_PERF=nopt LP_NUM_THREADS=1
PROGRAMS := build/runtimes/onnx2tf/.installed build/runtimes/mediapipe/.installed
BUILD_INPUTS := pyproject.toml setup.py $(wildcard qtool/kernels/c/*)
# The requirement of each extra, quoted for the shell.
EXTRAS = $(shell $(BIN)/python -c "import tomllib; \
	extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; \
	print(*(repr(each) for name in ('h5', 'lm', 'litert-lm', 'micro', 'onert', 'vela') for each in extras[name]))")

.PHONY: demo test test-quick lint bench bench-accuracy fuzz test-neon runtimes test-runtimes sanitize clean

demo: $(VENV)/.installed
	mkdir -p build
	$(BIN)/qtool quantize samples/digits.tflite --calibration samples/digits_calibration.npy -o build/digits.int8.tflite
	$(BIN)/qtool compare samples/digits.tflite build/digits.int8.tflite --data samples/digits_test.npy \
		--labels samples/digits_labels.npy --html build/report.html

test: $(VENV)/.installed-for-development
	$(BIN)/python -m pytest -n auto --dist worksteal -ra $(ARGS)

# The lower layers and one pass through the pipeline, in under a minute.
test-quick: $(VENV)/.installed-for-development
	$(BIN)/python -m pytest -n auto --dist worksteal -m "not runtimes" $(QUICK_TESTS) $(ARGS)

lint: $(VENV)/.installed-for-development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-for-development
	$(BIN)/python -m benchmarks.speed $(CORPUS)

bench-accuracy: $(VENV)/.installed-for-development
	$(BIN)/python -m benchmarks.accuracy $(CORPUS)

fuzz: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.fuzz.files --count 10000
	$(BIN)/python -m tests.fuzz.graphs --count 1000

test-neon: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.kernels.other_builds neon

runtimes: $(OLD_RUNTIMES:%=build/runtimes/%) $(VULKAN)/loader $(ARM)

# Over a gigabyte, so these are apart from the runtimes.
test-runtimes: runtimes $(PROGRAMS) $(VENV)/.installed-for-development
	$(ON_LAVAPIPE) $(BIN)/python -m pytest -m runtimes -ra $(ARGS)

sanitize: $(VENV)/.installed-for-development
	$(BIN)/python -m tests.kernels.other_builds sanitize

clean:
	rm -rf $(VENV) build dist *.egg-info qtool/kernels/_native*.so

# The last Python that the oldest releases have wheels for, and the last NumPy that they import.
$(OLD_PYTHON):
	micromamba create --quiet --yes --prefix $(CURDIR)/build/runtimes/python --channel conda-forge python=3.9 pip
	$(OLD_INSTALL) numpy==1.26.4

build/runtimes/tflite-%: | $(OLD_PYTHON)
	$(OLD_INSTALL) --target $@ tflite-runtime==$*

build/runtimes/litert-%: | $(OLD_PYTHON)
	$(OLD_INSTALL) --target $@ ai-edge-litert==$*

# Each is a dependency group in pyproject.toml. onnx2tf needs Python 3.12, the last that this MediaPipe has a wheel for.
$(PROGRAMS):
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=3.12 pip
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --group $(notdir $(@D))
	touch $@

# A software driver for the GPU accelerator. The loader has a folder to itself, so that it hides no other library.
$(VULKAN)/loader:
	micromamba create --quiet --yes --prefix $(VULKAN) --channel conda-forge mesa-lavapipe libvulkan-loader
	mkdir $@
	ln -s ../lib/libvulkan.so.1 $@

build/runtimes/arm/wheels: | $(VENV)/.installed-for-development
	scripts/set_up_arm.sh $(@D) $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Not every platform has a wheel of every extra, and the tests that need a missing one are skipped.
# Wheels only, because Vela takes many minutes to compile.
$(VENV)/.installed-for-development: $(BUILD_INPUTS) | $(BIN)/python
	$(INSTALL) --editable '.[test,lint]'
	for extra in $(EXTRAS); do $(INSTALL) --only-binary :all: "$$extra" || echo "Going on without $$extra."; done
	touch $@ $(VENV)/.installed
