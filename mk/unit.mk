# Each tests/unit/AREA/test_NAME.c is one Check program. AREA is common, daemon or client.
UNIT_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/*/test_*.c))
UNIT_MAIN := $(BUILD)/tests/unit/main.o
CHECK_LIBS = $(shell pkg-config --libs check)

# The other C files of an area are its tests' helpers.
unit_helpers = $(call objects,$(filter-out tests/unit/$(1)/test_%,$(wildcard tests/unit/$(1)/*.c)))

$(BUILD)/tests/unit/common.a: $(call unit_helpers,common)
$(BUILD)/tests/unit/daemon.a: $(call unit_helpers,daemon)
$(BUILD)/tests/unit/client.a: $(call unit_helpers,client)
$(addprefix $(BUILD)/tests/unit/,common.a daemon.a client.a): | $(UNIT_MAIN)

$(filter $(BUILD)/tests/unit/common/%,$(UNIT_PROGRAMS)): %: %.o $(UNIT_MAIN) \
		$(BUILD)/tests/unit/common.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS) $(CHECK_LIBS)

$(filter $(BUILD)/tests/unit/daemon/%,$(UNIT_PROGRAMS)): %: %.o $(UNIT_MAIN) \
		$(BUILD)/tests/unit/daemon.a $(BUILD)/libdaemon.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $(filter %.o,$^) $(filter %.a,$^) $(ADAPTER_FLAGS) $(DAEMON_LIBS) $(CHECK_LIBS)

$(BUILD)/tests/unit/daemon/test_crowd: $(COSTLESS_ADAPTERS)
$(BUILD)/tests/unit/daemon/test_crowd: ADAPTER_FLAGS := $(COSTLESS_FLAGS)

$(filter $(BUILD)/tests/unit/client/%,$(UNIT_PROGRAMS)): %: %.o $(UNIT_MAIN) \
		$(BUILD)/tests/unit/client.a $(BUILD)/libcli.a $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS) $(CHECK_LIBS)

.PHONY: unit-programs unit flows-long
unit-programs: $(UNIT_PROGRAMS)

unit: $(UNIT_PROGRAMS)
	@set -e; for program in $^; do $$program; done

flows-long: $(addprefix $(BUILD)/tests/unit/client/test_library_,flow_faults host_faults resharding)
	@set -e; for program in $^; do TENSORD_FLOW_ROUNDS=500 $$program; done
