# The shared library. From libcommon.a it takes only what needs no more than libc, protobuf-c and zstd.
LIBRARY_SONAME := libtensord.so.0
LIBRARY_STRICT := -Wl,--no-undefined

$(BUILD)/$(LIBRARY_SONAME): $(call objects,$(call sources,client/lib)) $(BUILD)/libcommon.a \
		client/lib/libtensord.map
	@echo "LD $@"
	@$(LINK) -shared -o $@ $(filter-out %.map,$^) -lprotobuf-c -lzstd -ldl \
		$(if $(findstring -fsanitize,$(ALL_CFLAGS)),,$(LIBRARY_STRICT)) \
		-Wl,-soname,$(LIBRARY_SONAME),--version-script,client/lib/libtensord.map

# A hard link, so that copying either name is enough.
$(BUILD)/libtensord.so: $(BUILD)/$(LIBRARY_SONAME)
	@ln -f $< $@

# These tests run the daemon that is built beside them.
$(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/client/test_library_*.c)): | $(BUILD)/tensord

$(BUILD)/tests/bench/planning: %: %.o $(BUILD)/libclient.a $(BUILD)/libcommon.a
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

.PHONY: bench-planning
bench-planning: $(BUILD)/tests/bench/planning
	@$<
