# `make deps` installs the Debian packages that are missing. Named beside other goals, it installs
# only what those need, and they wait for it.
BUILD_PACKAGES := build-essential pkg-config libbsd-dev libdlpack-dev libevent-dev libhwloc-dev \
	libibverbs-dev ibverbs-providers libinih-dev libjansson-dev libprotobuf-c-dev \
	protobuf-c-compiler libssl-dev libxxhash-dev libzip-dev libzstd-dev python3-numpy
DEB_PACKAGES := debhelper fakeroot
TEST_PACKAGES := check clang clang-format clang-tidy libclang-rt-dev llvm mypy shellcheck \
	python3-dev python3-pip python3-protobuf python3-pytest python3-pytest-xdist python3-seccomp \
	python3-setuptools python3-torch python3-venv python3-wheel python3-yaml git lintian man-db \
	openssl procps strace systemd busybox-static cpio ibverbs-utils iproute2 kmod nftables \
	qemu-system-x86 rdma-core
RELEASE_PACKAGES := libsystemd-dev
AARCH64_TOOLS := gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
BENCH_PACKAGES := iperf3 perftest ucx-utils python3-matplotlib

OTHER_GOALS := $(or $(filter-out deps,$(MAKECMDGOALS)),test)
NEEDS_TEST_TOOLS := $(filter-out all demo install deb wheel-portable aarch64,$(OTHER_GOALS))
PACKAGES = $(BUILD_PACKAGES) $(if $(filter deb,$(OTHER_GOALS)),$(DEB_PACKAGES)) \
	$(if $(NEEDS_TEST_TOOLS),$(DEB_PACKAGES) $(TEST_PACKAGES) $(RELEASE_PACKAGES)) \
	$(if $(filter %aarch64 test-thorough,$(OTHER_GOALS)),$(AARCH64_TOOLS)) \
	$(if $(filter bench%,$(OTHER_GOALS)),$(BENCH_PACKAGES))

export PROMTOOL ?= $(or $(shell command -v promtool),$(CACHE)/promtool)

.PHONY: deps install-packages
deps:
	@:

install-packages:
	@mk/deps.sh $(if $(NEEDS_TEST_TOOLS),--promtool '$(PROMTOOL)') $(sort $(PACKAGES))

# make brings included files up to date before any goal, and then starts again.
ifeq ($(filter deps,$(MAKECMDGOALS))$(MAKE_RESTARTS),deps)
include $(BUILD)/deps.stamp
$(BUILD)/deps.stamp: install-packages
	@mkdir -p $(@D) && touch $@
endif
