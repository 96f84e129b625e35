# `make check` is quick. `make test` and the longer `make test-thorough` need only Debian, and
# `make test-conda` adds current releases from conda-forge.
CHECK_STEPS := unit sim integration
TEST_STEPS := all lint unit-asan sim-asan demo integration-asan test-python integration-lab-quick
THOROUGH_STEPS := test-released fuzz integration-tsan test-python-asan test-gpu test-strict \
	test-install test-aarch64
CONDA_STEPS := lint-python test-rdma-core test-symbolize-conda test-python-conda \
	test-wheel-portable test-cuda-declarations test-frameworks-quick

INSTALL_TESTS = $(PYTHON) -m pytest -q -p no:cacheprovider $(PYTEST_FLAGS)

.PHONY: check test test-conda test-thorough unit-asan sim-asan test-install test-systemd
check:
	@MAKE='$(MAKE)' mk/steps.sh $(CHECK_STEPS)

test:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(TEST_STEPS)

test-conda:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(CONDA_STEPS)

test-thorough:
	@MAKE='$(MAKE)' WERROR=1 mk/steps.sh $(THOROUGH_STEPS)

unit-asan sim-asan: %-asan:
	@$(MAKE) VARIANT=asan $*

test-install: deb
	@TENSORD_DEBS=$(abspath $(BUILD)/deb) $(INSTALL_TESTS) tests/install/test_install.py

test-systemd: deb
	@TENSORD_DEBS=$(abspath $(BUILD)/deb) $(INSTALL_TESTS) tests/install/test_systemd.py
