# `make aarch64` cross-builds into build/aarch64, and `make test-aarch64` runs that under qemu-user.
AARCH64_ROOT ?= $(CACHE)/aarch64
AARCH64_PACKAGES := check libbz2-1.0 libevent-dev $(patsubst %,libevent-%-2.1-7,core extra openssl pthreads) \
	libhwloc-dev libinih-dev libinih1 libjansson-dev libjansson4 libprotobuf-c-dev libprotobuf-c1 \
	libssl-dev libssl3 libsubunit-dev libsubunit0 libxxhash-dev libxxhash0 libzip-dev libzip4 zlib1g \
	libhwloc15 libudev1 libsystemd0 libcap2 libgcrypt20 libgpg-error0 liblz4-1 liblzma5 libzstd-dev libzstd1
AARCH64_BUILD := $(BUILD)/aarch64
AARCH64_CFLAGS ?= -O2 -g
AARCH64_LIBRARIES := $(AARCH64_ROOT)/usr/lib/aarch64-linux-gnu:$(AARCH64_ROOT)/lib/aarch64-linux-gnu

# Headers that are the same on every architecture come from this machine's own packages.
AARCH64_MAKE = $(MAKE) BUILD=$(AARCH64_BUILD) CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar \
	CFLAGS='$(AARCH64_CFLAGS)' \
	CPPFLAGS='-isystem $(AARCH64_ROOT)/usr/include/aarch64-linux-gnu -isystem $(AARCH64_ROOT)/usr/include' \
	LDFLAGS='-L$(AARCH64_ROOT)/usr/lib/aarch64-linux-gnu -Wl,-rpath-link,$(AARCH64_LIBRARIES)'

$(AARCH64_ROOT):
	@mk/portable/fetch_debian.sh $@ bookworm arm64 $(AARCH64_PACKAGES)

# Programs run on Debian's own libc, since the cross compiler's lacks the modules of iconv.
$(AARCH64_ROOT)-libc:
	@mk/portable/fetch_debian.sh $@ bookworm arm64 libc6

.PHONY: aarch64 test-aarch64
aarch64: | $(AARCH64_ROOT)
	+@$(AARCH64_MAKE) all

# The others start many daemons or TLS links, which takes the emulator seconds each.
AARCH64_TESTS ?= not (test_library_ or test_files_api or test_channels or test_crowd) or test_library_parts

# Optimisation would make the build much longer than the tests.
test-aarch64: AARCH64_BUILD := $(BUILD)/aarch64-tests
test-aarch64: AARCH64_CFLAGS := -O0
test-aarch64: all | $(AARCH64_ROOT) $(AARCH64_ROOT)-libc
	+@$(AARCH64_MAKE) all unit-programs
	@TENSORD_BUILD=$(abspath $(BUILD)) AARCH64_BUILD=$(abspath $(AARCH64_BUILD)) \
		AARCH64_LIBC=$(AARCH64_ROOT)-libc \
		AARCH64_LIBRARIES=$(AARCH64_LIBRARIES) $(INSTALL_TESTS) $(IN_PARALLEL) \
		-k '$(AARCH64_TESTS)' tests/portable/test_aarch64.py
