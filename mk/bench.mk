# The comparison with other engines. BENCH_FLAGS='--help' lists the choices; HOSTS=A,B runs the RDMA
# part on two real hosts instead of the lab.
BENCH := $(BUILD)/tests/bench

# As prerequisites before libdaemon.a, and with the flag, these take the place of libibverbs.
COSTLESS_ADAPTERS := $(call objects,$(call sources,tests/bench/costless))
COSTLESS_FLAGS := -Wl,--wrap=open

$(BENCH)/protocol: %: %.o $(BENCH)/protocol_end.o $(BUILD)/libdaemon.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(DAEMON_LIBS)

$(BENCH)/verbs_cost: %: %.o $(BENCH)/protocol_end.o $(COSTLESS_ADAPTERS) $(BUILD)/libdaemon.a \
		$(BUILD)/libcommon.a
	@$(LINK) $(COSTLESS_FLAGS) -o $@ $^ $(DAEMON_LIBS)

$(BENCH)/floors: %: %.o
	@$(LINK) -o $@ $^ -lssl -lcrypto

$(BENCH)/count_allocations.so: %.so: %.o
	@$(LINK) -shared -o $@ $^

.PHONY: bench bench-quick bench-resharding bench-programs bench-own-cost
bench-own-cost: $(BENCH)/protocol $(BENCH)/verbs_cost
	@echo "CPU time of the protocol code alone, for each transfer:" && $(BENCH)/protocol
	@echo "CPU time with the verbs transport, over adapters that cost nothing, for each tensor or block:"
	@$(BENCH)/verbs_cost

bench-programs: tested-programs python \
	$(addprefix $(BENCH)/,protocol verbs_cost floors count_allocations.so)

bench: bench-programs
	@$(PYTHON) tests/bench/compare.py --build=$(BUILD) $(if $(HOSTS),--hosts=$(HOSTS) --parts=rdma) \
		$(BENCH_FLAGS)

bench-quick: bench-programs
	@$(PYTHON) tests/bench/compare.py --build=$(BUILD) --parts=sync,tcp --rounds=3 --name=quick \
		--only='weight sync|stream, 256 MiB|python round' $(BENCH_FLAGS)

bench-resharding: bench-programs conda-environment
	@$(PYTHON) tests/bench/compare.py --build=$(BUILD) --parts=resharding \
		--python=$(CONDA_PREFIX_DIR)/bin/python $(BENCH_FLAGS)
