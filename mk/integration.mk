# Tests of real processes. PYTEST_FLAGS='-k NAME' picks some; HOSTS=A,B replaces the lab by real hosts.
# Tests wait much of the time, so one more runs at once than there are cores.
IN_PARALLEL ?= -n $(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8)))
TESTED_PROGRAMS := $(addprefix $(BUILD)/,tensord tensorctl driver)
INTEGRATION = $(PYTHON) -m pytest -q -p no:cacheprovider tests/integration --build=$(BUILD) \
	$(if $(HOSTS),--hosts=$(HOSTS))

WITH_THREADS := -m 'not lab and not no_tsan' -k 'not (test_symbolize or test_manual or test_cli_usage \
	or test_cli_spellings or test_cli_files or test_library_shape or above_4_gib)'
LAB_QUICK := (test_chaos or test_crashes or test_paths or test_promises or test_protocol or test_rdma \
	or test_watch or test_gpu_direct or lent_tensors_flow) and not ten_thousand

$(BUILD)/driver: $(call objects,$(call sources,tests/integration/driver)) $(BUILD)/libclient.a \
		$(BUILD)/libcommon.a
	@echo "LD $@"
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: tested-programs integration integration-asan integration-tsan integration-lab \
	integration-lab-quick integration-long chaos-long load
tested-programs: $(TESTED_PROGRAMS)

integration: tested-programs
	@$(INTEGRATION) $(if $(filter tsan,$(VARIANT)),$(WITH_THREADS),-m 'not lab') $(IN_PARALLEL) \
		$(PYTEST_FLAGS)

integration-asan integration-tsan: integration-%:
	@$(MAKE) VARIANT=$* integration

integration-lab-quick:
	@$(MAKE) integration-lab PYTEST_FLAGS="-k '$(LAB_QUICK)'"

# These run on the audit build, which asserts the daemon's own books.
ifeq ($(VARIANT),)
integration-lab integration-long chaos-long:
	@$(MAKE) VARIANT=audit $@
else
integration-lab: tested-programs $(BUILD)/tests/lab/libdmabuf-shim.so
	@$(INTEGRATION) -m lab $(PYTEST_FLAGS)

integration-long: tested-programs
	@$(INTEGRATION) --long --lab-memory=6144 -m long -k 'not chaos' $(PYTEST_FLAGS)

chaos-long: tested-programs
	@$(INTEGRATION) --long -m long -k chaos -s $(PYTEST_FLAGS)
endif

load: tested-programs
	@$(PYTHON) tests/integration/load.py --build=$(BUILD)
