# The lab's tests under the strict adapter; see docs/testing.md. PROFILES=NAME picks a profile.
PROFILES ?= connectx-ib connectx-roce broadcom
# What CI has time for.
STRICT_QUICK := test_strict or all_eight_rails or dead_rails or at-the-reader \
	or exact_at_every_size or quiet_after_a_cancel or ranges_gather

$(BUILD)/libstrict.so: $(call objects,$(call sources,tests/lab/strict)) tests/lab/strict/exports.map
	@echo "LD $@"
	@$(LINK) -shared -Wl,-z,defs,--version-script=$(filter %.map,$^) -o $@ $(filter %.o,$^) -lxxhash

# Lets a memfd stand in for a dma-buf.
DMABUF_SHIM := $(BUILD)/tests/lab/libdmabuf-shim.so
$(DMABUF_SHIM): $(call objects,$(call sources,tests/lab/dmabuf))
	@echo "LD $@"
	@$(LINK) -shared -Wl,-z,defs -o $@ $^

$(BUILD)/planted-faults: $(BUILD)/tests/lab/planted_faults.o
	@echo "LD $@"
	@$(LINK) -o $@ $^ -libverbs

.PHONY: strict-programs test-strict test-strict-long
strict-programs: $(BUILD)/libstrict.so $(BUILD)/planted-faults $(DMABUF_SHIM)

ifeq ($(VARIANT),)
test-strict test-strict-long:
	@$(MAKE) VARIANT=audit $@
else
test-strict: tested-programs strict-programs
	@$(INTEGRATION) --strict-adapter=connectx-ib -m lab -k '$(STRICT_QUICK)' $(PYTEST_FLAGS)

test-strict-long: tested-programs strict-programs
	@status=0; for profile in $(PROFILES); do echo "=== $$profile"; \
		$(INTEGRATION) --strict-adapter=$$profile -m lab $(PYTEST_FLAGS) || status=1; \
	done; exit $$status
endif
