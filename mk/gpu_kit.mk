# The GPU benchmark, and a kit that runs it and the GPU suite on a host with nothing installed.
$(BUILD)/tests/gpu/bench: %: %.o $(GPU_SUPPORT) $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: bench-gpu
bench-gpu: all $(BUILD)/tests/gpu/bench
	@tests/gpu/kit/bench.sh $(BUILD) $(BUILD)/tests/gpu/bench $(BENCH_FLAGS)

GPU_KIT := $(BUILD)/dist/tensord-gpu-kit.tar.gz
GPU_KIT_PROGRAMS = $(patsubst %.c,$(WHEEL_BUILD)/%,tests/gpu/bench.c \
	$(filter-out %_no_driver.c,$(wildcard tests/gpu/test_library_*.c)))
GPU_KIT_DRIVER = $(WHEEL_BUILD)/tests/gpu/lib/libcuda.so.1

.PHONY: gpu-kit test-gpu-kit
gpu-kit: wheel-portable
	@$(call conda_environment,$(WHEEL_TOOLS),$(WHEEL_TOOL_PACKAGES) check pytest)
	@$(MAKE) $(WHEEL_FLAGS) BUILD=$(WHEEL_BUILD) CHECK_LIBS=-lcheck $(GPU_KIT_PROGRAMS) \
		$(GPU_KIT_DRIVER)
	@$(WHEEL_TOOLS)/bin/python -B mk/portable/gpu_kit.py $(GPU_KIT) --wheel $(PORTABLE_WHEEL) \
		--driver $(GPU_KIT_DRIVER) --programs $(GPU_KIT_PROGRAMS)

test-gpu-kit: gpu-kit
	@folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && tar xf $(GPU_KIT) -C "$$folder" && \
		PYTHON=$(PYTHON) "$$folder/tensord-gpu-kit/run" --test-driver
