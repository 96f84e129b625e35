# The test driver, which stands in for a GPU; see tests/gpu/README.md.
GPU_DRIVER := $(BUILD)/tests/gpu/lib/libcuda.so.1
GPU_SUPPORT := $(BUILD)/tests/gpu/cuda_support.o
WITH_GPU_DRIVER = LD_LIBRARY_PATH=$(abspath $(dir $(GPU_DRIVER)))

$(GPU_DRIVER): $(call objects,$(call sources,tests/gpu/driver)) tests/gpu/driver/exports.map
	@mkdir -p $(@D)
	@echo "LD $@"
	@$(LINK) -shared -o $@ $(filter %.o,$^) \
		-Wl,-z,nodelete,-soname,$(@F),--version-script,$(filter %.map,$^)

.PHONY: gpu-driver
gpu-driver: $(GPU_DRIVER)
