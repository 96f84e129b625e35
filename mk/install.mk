# `make install` and `make deb`.
PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system
SYSCONFDIR ?= $(if $(filter /usr /usr/,$(PREFIX)),/etc,$(PREFIX)/etc)

# $(call install_text,FILE,DESTINATION) also puts this installation's folders into the text.
define install_text
sed -e 's|/usr/bin/tensord|$(BINDIR)/tensord|g' -e 's|/etc/tensord|$(SYSCONFDIR)/tensord|g' \
	-e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' -e 's|@VERSION@|$(VERSION)|' \
	$(1) | install -D -m 644 /dev/stdin "$(DESTDIR)$(2)"
endef

.PHONY: install deb
install: all
	@install -D -t "$(DESTDIR)$(BINDIR)" $(BUILD)/tensord $(BUILD)/tensorctl
	@install -D -m 644 $(BUILD)/libtensord.so "$(DESTDIR)$(LIBDIR)/libtensord.so.$(VERSION)"
	@ln -sf libtensord.so.$(VERSION) "$(DESTDIR)$(LIBDIR)/$(LIBRARY_SONAME)"
	@ln -sf $(LIBRARY_SONAME) "$(DESTDIR)$(LIBDIR)/libtensord.so"
	@install -D -m 644 -t "$(DESTDIR)$(INCLUDEDIR)" client/lib/tensord.h
	@install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/tensord" docs/c-api.md docs/gpu.md
	@install -D -m 644 -t "$(DESTDIR)$(DATADIR)/doc/tensord/examples" examples/c/*.c
	@$(call install_text,conf/tensord.pc.in,$(LIBDIR)/pkgconfig/tensord.pc)
	@$(foreach unit,$(wildcard systemd/*),\
		$(call install_text,$(unit),$(UNITDIR)/$(notdir $(unit))) &&) true
	@$(foreach page,$(wildcard man/*),\
		$(call install_text,$(page),$(DATADIR)/man/man$(subst .,,$(suffix $(page)))/$(notdir $(page))) &&) true
	@install -D -m 644 completion/tensorctl.bash \
		"$(DESTDIR)$(DATADIR)/bash-completion/completions/tensorctl"
	@test -e "$(DESTDIR)$(SYSCONFDIR)/tensord/tensord.ini" || \
		install -D -m 644 -t "$(DESTDIR)$(SYSCONFDIR)/tensord" conf/tensord.ini
	@echo "installed under $(DESTDIR)$(PREFIX)"

# debhelper cleans and litters the tree that it builds in, so it gets a copy. Its own flags apply.
deb:
	@rm -rf $(BUILD)/deb && mkdir -p $(BUILD)/deb/tensord
	@cp -a LICENSE Makefile client common completion conf daemon debian docs examples man mk proto systemd \
		$(BUILD)/deb/tensord
	@cd $(BUILD)/deb/tensord && env -u MAKEFLAGS -u MAKELEVEL -u BUILD -u VARIANT -u DESTDIR \
		dpkg-buildpackage --build=binary --no-sign >../log 2>&1 || { tail -n 40 ../log; exit 1; }
	@rm -rf $(BUILD)/deb/tensord
	@ls $(BUILD)/deb/*.deb
