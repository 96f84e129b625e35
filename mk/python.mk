# `make python` lays the package out in build/python, for PYTHONPATH. `make wheel` packs it.
PYTHON_PACKAGE := $(BUILD)/python/tensord
PYTHON_INCLUDE = $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')
PYTHON_FILES := $(patsubst client/python/%,$(BUILD)/python/%,\
	$(wildcard $(addprefix client/python/tensord/,*.py */*.py *.pyi py.typed)))
PYTHON_TEST = PYTHONPATH=$(abspath $(BUILD)/python) TENSORD_BUILD=$(BUILD)
# The markers of tests that have targets of their own.
ELSEWHERE := (gpu or jax or rdma)

.PHONY: python wheel test-python test-python-asan test-python-conda test-python-jax \
	test-python-gpu test-python-rdma python-long bench-queues

python: $(PYTHON_FILES) $(addprefix $(PYTHON_PACKAGE)/,_native.abi3.so bin/tensord bin/tensorctl)

$(BUILD)/client/python/%.o: ALL_CPPFLAGS += -isystem $(PYTHON_INCLUDE) -fvisibility=hidden

$(PYTHON_PACKAGE)/_native.abi3.so: $(call objects,$(call sources,client/python/native client/files)) \
		$(BUILD)/libclient.a $(BUILD)/libcommon.a
	@mkdir -p $(@D)
	@echo "LD $@"
	@$(LINK) -shared -Wl,--exclude-libs,ALL -o $@ $^ $(COMMON_LIBS)

$(PYTHON_FILES): $(BUILD)/python/%: client/python/%
	@install -D -m 644 $< $@

$(PYTHON_PACKAGE)/bin/%: $(BUILD)/%
	@install -D $< $@

wheel: python
	TENSORD_BUILD=$(BUILD) $(PYTHON) -m pip wheel --quiet --no-build-isolation --no-deps \
		--no-index --wheel-dir $(BUILD)/dist .

test-python: python
	$(PYTHON_TEST) $(PYTHON) -m pytest tests/python -m 'not conda and not $(ELSEWHERE)' $(IN_PARALLEL)

# The interpreter was not built with the sanitizer, and does not free everything at exit.
ifeq ($(VARIANT),asan)
SANITIZED_PYTHON = ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)"
test-python-asan: python
	$(PYTHON_TEST) $(SANITIZED_PYTHON) $(PYTHON) -m pytest tests/python -m 'not conda and not $(ELSEWHERE)' --capture=sys \
		$(IN_PARALLEL) \
		--ignore tests/python/test_install.py --ignore tests/python/test_examples.py
else
test-python-asan:
	@$(MAKE) VARIANT=asan $@
endif

# On the test driver, and with VARIANT=asan under the sanitizers.
test-python-gpu: python gpu-driver
	$(PYTHON_TEST) $(WITH_GPU_DRIVER) $(SANITIZED_PYTHON) $(PYTHON) -m pytest tests/python -m gpu \
		--capture=sys $(PYTEST_FLAGS)

# The same module, on conda-forge's Python and current PyTorch, with Ray and safetensors.
test-python-conda: python test-python-jax
	$(PYTHON_TEST) $(CONDA_PREFIX_DIR)/bin/python -m pytest tests/python \
		-m 'not debian and not $(ELSEWHERE)'

# In an environment of its own, which has no PyTorch.
test-python-jax: python
	$(PYTHON_TEST) $(JAX_DIR)/bin/python -m pytest tests/python/test_jax.py

# The seeded tests of trees and of resharding, with a hundred times as many cases.
python-long: python
	$(PYTHON_TEST) TENSORD_TEST_ROUNDS=100 $(PYTHON) -m pytest tests/python -k random -m 'not conda and not gpu'

bench-queues: python
	@$(PYTHON_TEST) $(CONDA_PREFIX_DIR)/bin/python tests/bench/queues.py $(BENCH_FLAGS)

test-python-rdma: python
	$(PYTHON_TEST) $(PYTHON) -m pytest tests/python -m rdma
