# Benchmarks of a daemon that many jobs share. Each fails if it misses its target, and
# BENCH_FLAGS='--help' lists its choices. bench-priorities needs root.
$(BUILD)/tests/bench/priorities: %: %.o $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: bench-priorities bench-longest-turn bench-upgrade bench-tracing
bench-priorities: $(BUILD)/tests/bench/priorities

bench-priorities bench-longest-turn bench-upgrade bench-tracing: bench-%: tested-programs
	@$(PYTHON) tests/bench/$(subst -,_,$*).py --build=$(BUILD) $(BENCH_FLAGS)
