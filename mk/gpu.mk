# The test driver, which stands in for a GPU; see tests/gpu/README.md.
GPU_DRIVER := $(BUILD)/tests/gpu/lib/libcuda.so.1
GPU_SUPPORT := $(BUILD)/tests/gpu/cuda_support.o
WITH_GPU_DRIVER = LD_LIBRARY_PATH=$(abspath $(dir $(GPU_DRIVER)))

$(GPU_DRIVER): $(call objects,$(call sources,tests/gpu/driver)) tests/gpu/driver/exports.map
	@mkdir -p $(@D)
	@echo "LD $@"
	@$(LINK) -shared -o $@ $(filter %.o,$^) \
		-Wl,-z,nodelete,-soname,$(@F),--version-script,$(filter %.map,$^)

$(BUILD)/tests/gpu/test_driver_rules: %: %.o $(GPU_SUPPORT) $(BUILD)/tests/unit/main.o
	@$(LINK) -o $@ $^ -ldl $(CHECK_LIBS)

.PHONY: gpu-driver test-gpu-driver test-cuda-declarations
gpu-driver: $(GPU_DRIVER)

# The Python tests would need a sanitizer preloaded, so they run on the plain build only.
test-gpu-driver: $(BUILD)/tests/gpu/test_driver_rules $(GPU_DRIVER)
	@$(WITH_GPU_DRIVER) $<
ifeq ($(VARIANT),)
	@$(WITH_GPU_DRIVER) $(INSTALL_TESTS) tests/gpu/test_helpers.py tests/gpu/test_kernel_text.py
endif

# Only cuda.h and ptxas are needed, so not the compilers that their packages depend on.
CUDA_DIR ?= $(CACHE)/cuda
test-cuda-declarations:
	@test -x $(CUDA_DIR)/bin/ptxas || $(MICROMAMBA) create -q -y -p $(CUDA_DIR) --no-deps \
		--override-channels -c conda-forge cuda-cudart-dev_linux-64 cuda-nvcc-tools
	@CUDA_DIR=$(CUDA_DIR) $(INSTALL_TESTS) tests/gpu/check_declarations.py

# The library's suite, which is the same on a real driver.
GPU_SUITE := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/gpu/test_library_*.c))
WITHOUT_CUDA := $(BUILD)/tests/gpu/test_library_no_driver
GPU_CHAOS := $(BUILD)/tests/gpu/test_library_chaos
GPU_CLIENT := $(BUILD)/tests/gpu/lab/client
GPU_HELPERS := $(BUILD)/tests/gpu/guarded.o $(GPU_SUPPORT) \
	$(addprefix $(BUILD)/,tests/unit/client.a libclient.a libcommon.a)
GPU_SUITE_PARTS := $(BUILD)/tests/gpu/suite.o $(GPU_HELPERS)
GPU_CLIENT_PARTS := $(patsubst %,$(BUILD)/tests/integration/driver/%.o,buffers fields results) \
	$(GPU_HELPERS)

$(filter-out $(WITHOUT_CUDA),$(GPU_SUITE)): $(GPU_SUITE_PARTS)
$(WITHOUT_CUDA): $(BUILD)/tests/unit/main.o $(GPU_HELPERS)
$(GPU_CLIENT): $(GPU_CLIENT_PARTS)
$(GPU_SUITE) $(GPU_CLIENT): %: %.o | $(BUILD)/tensord
	@$(LINK) -o $@ $^ $(COMMON_LIBS) $(CHECK_LIBS)

# For tests/gpu/planted.py.
test-gpu-planted test-gpu-lab: export TENSORD_BUILD = $(BUILD)
test-gpu-planted test-gpu-lab: export GPU_COMPILE = $(LINK) $(ALL_CPPFLAGS)
test-gpu-planted: export GPU_SUITE_LIBS = $(GPU_SUITE_PARTS) $(COMMON_LIBS) $(CHECK_LIBS)
test-gpu-lab: export GPU_CLIENT_LIBS = $(GPU_CLIENT_PARTS) $(COMMON_LIBS) $(CHECK_LIBS)

.PHONY: gpu-suite-programs $(GPU_SUITE:=.run) test-gpu test-gpu-asan test-gpu-tsan test-gpu-suite \
	test-gpu-chaos test-gpu-planted test-gpu-lab gpu-chaos-long
gpu-suite-programs: $(GPU_SUITE)

$(GPU_SUITE:=.run): %.run: % $(GPU_DRIVER)
	@$(WITH_GPU_DRIVER) $<

test-gpu-suite: $(GPU_SUITE:=.run)
	@$(WITHOUT_CUDA)

test-gpu-chaos: $(GPU_CHAOS).run

test-gpu-planted: $(GPU_SUITE) $(GPU_DRIVER)
	@$(WITH_GPU_DRIVER) $(INSTALL_TESTS) tests/gpu/test_planted.py

ifeq ($(VARIANT),)
test-gpu-lab:
	@$(MAKE) VARIANT=audit $@
else
test-gpu-lab: tested-programs $(BUILD)/tests/lab/libdmabuf-shim.so $(GPU_CLIENT) $(GPU_DRIVER)
	@$(INSTALL_TESTS) tests/gpu/lab --build=$(BUILD)
endif

test-released: $(GPU_CLIENT) $(GPU_DRIVER) $(BUILD)/tests/lab/libdmabuf-shim.so

test-gpu-asan:
	@$(MAKE) VARIANT=asan test-gpu-driver test-gpu-suite test-gpu-planted test-python-gpu

test-gpu-tsan:
	@$(MAKE) VARIANT=tsan test-gpu-chaos

test-gpu:
	@MAKE='$(MAKE)' mk/steps.sh test-gpu-driver test-gpu-asan test-gpu-tsan test-gpu-lab

gpu-chaos-long:
	@for variant in asan tsan; do \
		TENSORD_CHAOS_SEEDS=200 $(MAKE) VARIANT=$$variant test-gpu-chaos || exit; done
