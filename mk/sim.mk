# The seeded simulator. `make sim SEED=N SCHEDULES=1` replays one schedule, event by event.
SEED ?= 1
SCHEDULES ?= 10000

$(BUILD)/sim: $(call objects,$(call sources,tests/sim daemon/rendezvous)) $(BUILD)/libcommon.a
	@$(LINK) -Wl,--wrap=malloc,--wrap=calloc,--wrap=free -o $@ $^ $(COMMON_LIBS)

.PHONY: sim sim-long
sim: $(BUILD)/sim
	@ASAN_OPTIONS=abort_on_error=1 UBSAN_OPTIONS=abort_on_error=1 $< $(SEED) $(SCHEDULES)

sim-long:
	@$(MAKE) VARIANT=audit sim SCHEDULES=1000000
