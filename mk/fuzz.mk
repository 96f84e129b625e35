# Each tests/fuzz/fuzz_NAME.c is a libFuzzer target. tests/fuzz/seeds/NAME may hold first inputs.
FUZZ_NAMES := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
# Leaks are looked for at exit, since doing so after each input leaves little time to fuzz.
FUZZ_SECONDS ?= 4

.PHONY: fuzz fuzz-long
fuzz:
	@$(MAKE) VARIANT=fuzz $(FUZZ_NAMES:%=fuzz-%)

fuzz-long:
	@$(MAKE) fuzz FUZZ_SECONDS=600

ifeq ($(VARIANT),fuzz)
$(FUZZ_NAMES:%=$(BUILD)/fuzz_%): $(BUILD)/%: $(BUILD)/tests/fuzz/%.o $(BUILD)/libdaemon.a \
		$(BUILD)/libcli.a $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -fsanitize=fuzzer -o $@ $^ $(DAEMON_LIBS)

$(BUILD)/fuzz_local: LDFLAGS += -Wl,--wrap=peers_route,--wrap=peers_ping,--wrap=peers_doctor

.PHONY: $(FUZZ_NAMES:%=fuzz-%)
$(FUZZ_NAMES:%=fuzz-%): fuzz-%: $(BUILD)/fuzz_%
	@mkdir -p $(BUILD)/corpus/$*
	@$< -seed=1 -detect_leaks=0 -max_total_time=$(FUZZ_SECONDS) -timeout=25 -artifact_prefix=$(BUILD)/$*- \
		$(BUILD)/corpus/$* $(wildcard tests/fuzz/seeds/$*) 2>$(BUILD)/$*.log \
		|| { tail -n 60 $(BUILD)/$*.log; exit 1; }
	@echo "fuzz $*: $$(tail -n 1 $(BUILD)/$*.log)"
endif
