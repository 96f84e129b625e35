# `make check` is quick, and `make test` needs only Debian. `make test-conda` adds current releases
# from conda-forge, and `make test-compatibility` the last release and another architecture.
CHECK_STEPS := unit sim integration
TEST_STEPS := all lint unit unit-asan sim-asan fuzz demo integration-asan integration-tsan \
	integration-lab test-python test-python-asan test-python-rdma test-install
COMPATIBILITY_STEPS := test-released test-aarch64
CONDA_STEPS := lint-python test-rdma-core test-symbolize-conda test-python-conda \
	test-wheel-portable

INSTALL_TESTS = $(PYTHON) -m pytest -q -p no:cacheprovider $(PYTEST_FLAGS)

.PHONY: check test test-conda test-compatibility unit-asan sim-asan test-install test-systemd
check:
	@MAKE='$(MAKE)' mk/steps.sh $(CHECK_STEPS)

test:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(TEST_STEPS)

test-conda:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(CONDA_STEPS)

test-compatibility:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(COMPATIBILITY_STEPS)

unit-asan sim-asan: %-asan:
	@$(MAKE) VARIANT=asan $*

test-install: deb
	@TENSORD_DEBS=$(abspath $(BUILD)/deb) $(INSTALL_TESTS) tests/install/test_install.py

test-systemd: deb
	@TENSORD_DEBS=$(abspath $(BUILD)/deb) $(INSTALL_TESTS) tests/install/test_systemd.py
