# The GPU benchmark, and a kit that runs it and the GPU suite on a host with nothing installed.
$(BUILD)/tests/gpu/bench: %: %.o $(GPU_SUPPORT) $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: bench-gpu
bench-gpu: all $(BUILD)/tests/gpu/bench
	@tests/gpu/kit/bench.sh $(BUILD) $(BUILD)/tests/gpu/bench $(BENCH_FLAGS)
