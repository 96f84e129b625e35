# Helpers of the call-stack tests. TORCH_PYTHON=PATH runs those with that interpreter's PyTorch.
$(BUILD)/write_table: $(BUILD)/tests/callstack/write_table.o $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

$(BUILD)/bench_debug_table: $(BUILD)/tests/bench/debug_table.o $(BUILD)/libclient.a \
		$(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: symbolize-tests bench-debug-table
tested-programs: $(BUILD)/write_table

symbolize-tests: $(BUILD)/tensorctl $(BUILD)/write_table
	@$(PYTHON) -m pytest -q -p no:cacheprovider tests/integration/test_symbolize.py --build=$(BUILD)

bench-debug-table: $(BUILD)/bench_debug_table $(BUILD)/tensord
	@$^
