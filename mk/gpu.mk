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
