# `make wheel-portable` builds a wheel for any x86-64 Linux with glibc 2.28 or later. The compiler,
# the C library and inih are old or unpatched on purpose, so it also shows that those will do.
WHEEL_TOOLS ?= $(CACHE)/wheel-tools
WHEEL_TOOL_PACKAGES := gcc_impl_linux-64=8.5 sysroot_linux-64=2.28 python=3.10 pip setuptools wheel \
	auditwheel patchelf jansson libevent libzip openssl=3 protobuf-c xxhash zstd
INIH_SOURCE ?= $(CACHE)/inih
WHEEL_PLATFORM := manylinux_2_28_x86_64
WHEEL_BUILD := $(abspath $(BUILD)/portable)
WHEEL_CC := $(WHEEL_TOOLS)/bin/x86_64-conda-linux-gnu-gcc
WHEEL_CFLAGS ?= -O2
PORTABLE_WHEEL := $(BUILD)/dist/tensord-$(VERSION)-cp310-abi3-$(WHEEL_PLATFORM).whl

# Only the headers of these Debian packages are used.
HEADER_PACKAGES := libbsd-dev libdlpack-dev libhwloc-dev libibverbs-dev
BORROWED_HEADERS := $(addprefix /usr/include/,bsd dlpack hwloc hwloc.h infiniband rdma)
# Debian keeps one of hwloc's headers apart, in a folder whose name is taken.
HWLOC_CONFIG := /usr/include/x86_64-linux-gnu/hwloc

.PHONY: wheel-portable wheel-tools wheel-test-environments test-wheel-portable
wheel-tools:
	@$(call conda_environment,$(WHEEL_TOOLS),$(WHEEL_TOOL_PACKAGES))

$(INIH_SOURCE)/ini.c:
	@mk/portable/fetch_debian.sh $(@D) trixie source libinih

$(WHEEL_BUILD)/libinih.a: $(INIH_SOURCE)/ini.c | wheel-tools
	@mkdir -p $(@D)/include/x86_64 && ln -sf $(HWLOC_CONFIG) $(@D)/include/x86_64
	@ln -sf $(BORROWED_HEADERS) $(INIH_SOURCE)/ini.h $(@D)/include
	@$(WHEEL_CC) $(WHEEL_CFLAGS) -fPIC $(HARDENING) -c -o $(@D)/ini.o $<
	@$(AR) rcs $@ $(@D)/ini.o

# This gcc warns of missing fields in initializers that name their fields.
WHEEL_FLAGS = CC=$(WHEEL_CC) CFLAGS='$(WHEEL_CFLAGS) -Wno-missing-field-initializers' \
	CPPFLAGS='$(addprefix -isystem ,$(addprefix $(WHEEL_BUILD)/include,/ /x86_64) $(WHEEL_TOOLS)/include)' \
	LDFLAGS='-L$(WHEEL_BUILD) -L$(WHEEL_TOOLS)/lib -Wl,-rpath-link,$(WHEEL_TOOLS)/lib'

# setuptools gets a folder of its own, since it packs whatever an earlier build left in its usual one.
wheel-portable: $(WHEEL_BUILD)/libinih.a | wheel-tools
	@$(MAKE) $(WHEEL_FLAGS) BUILD=$(WHEEL_BUILD) PYTHON=$(WHEEL_TOOLS)/bin/python all python
	@rm -rf $(WHEEL_BUILD)/packing && mkdir $(WHEEL_BUILD)/packing
	@printf '[build]\nbuild_base = %s\n' $(WHEEL_BUILD)/packing >$(WHEEL_BUILD)/setup.cfg
	@env -u MAKEFLAGS -u MAKELEVEL $(WHEEL_FLAGS) TENSORD_BUILD=$(WHEEL_BUILD) \
		DIST_EXTRA_CONFIG=$(WHEEL_BUILD)/setup.cfg $(WHEEL_TOOLS)/bin/python -m pip wheel --quiet \
		--no-build-isolation --no-deps --no-index --wheel-dir $(WHEEL_BUILD)/packing/dist .
	@$(WHEEL_TOOLS)/bin/python mk/portable/bundle.py $(WHEEL_BUILD)/packing/dist/*.whl $(BUILD)/dist \
		--platform $(WHEEL_PLATFORM) --licence inih=$(INIH_SOURCE)/LICENSE.txt \
		$(foreach package,$(HEADER_PACKAGES),--licence $(package)=/usr/share/doc/$(package)/copyright)
	@ls $(PORTABLE_WHEEL)

# A Python with none of the wheel's libraries, and the oldest rdma-core that is supported.
BARE_PYTHON ?= $(CACHE)/bare-python
OLD_RDMA_CORE ?= $(CACHE)/rdma-core-28
wheel-test-environments: | wheel-tools
	@$(call conda_environment,$(BARE_PYTHON),python=3.10 numpy pip bubblewrap)
	@$(call conda_environment,$(OLD_RDMA_CORE),rdma-core=28)

test-wheel-portable: wheel-portable wheel-test-environments
	@TENSORD_WHEEL=$(abspath $(PORTABLE_WHEEL)) BARE_PYTHON=$(BARE_PYTHON) \
		OLD_RDMA_CORE=$(OLD_RDMA_CORE) OLD_GLIBC=$(WHEEL_TOOLS)/x86_64-conda-linux-gnu/sysroot \
		$(INSTALL_TESTS) tests/portable/test_wheel.py
