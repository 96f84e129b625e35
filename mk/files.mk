# libtensord-files. Linking it to the shared libtensord proves that it uses only the public API.
FILES_SONAME := libtensord-files.so.0

all: $(BUILD)/libtensord-files.so

$(BUILD)/$(FILES_SONAME): $(call objects,$(call sources,client/files)) $(BUILD)/libcommon.a \
		$(BUILD)/libtensord.so client/files/libtensord-files.map
	@echo "LD $@"
	@$(LINK) -shared -o $@ $(filter %.o %.a,$^) -L$(BUILD) -ltensord -ljansson -lprotobuf-c -lzip -lm \
		$(if $(findstring -fsanitize,$(ALL_CFLAGS)),,-Wl,--no-undefined) \
		-Wl,-soname,$(FILES_SONAME),--version-script,client/files/libtensord-files.map

$(BUILD)/libtensord-files.so: $(BUILD)/$(FILES_SONAME)
	@ln -f $< $@

$(BUILD)/tests/unit/client/test_files_api: | $(BUILD)/tensord

.PHONY: install-files
install: install-files
install-files: all
	@install -D -m 644 $(BUILD)/$(FILES_SONAME) "$(DESTDIR)$(LIBDIR)/libtensord-files.so.$(VERSION)"
	@ln -sf libtensord-files.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(FILES_SONAME)"
	@ln -sf $(FILES_SONAME) "$(DESTDIR)$(LIBDIR)/libtensord-files.so"
	@install -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)" client/files/tensord_files.h
	@$(call install_text,conf/tensord-files.pc.in,$(LIBDIR)/pkgconfig/tensord-files.pc)
	@install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/tensord" docs/files.md
