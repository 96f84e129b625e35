# The plug-ins for PyTorch. TORCH_PYTHON=... runs them on another release; it needs pytest.
TORCH_ENVIRONMENT := $(if $(TORCH_PYTHON),,conda-environment)
WITH_TORCH = PYTHONPATH=$(abspath $(BUILD)/python):$(abspath tests/frameworks/torch_support) \
	$(or $(TORCH_PYTHON),$(CONDA_PREFIX_DIR)/bin/python)
TORCH_TESTS := test-checkpoint test-distributed

.PHONY: $(TORCH_TESTS) $(TORCH_TESTS:=-quick) bench-checkpoints

$(TORCH_TESTS): test-%: python $(TORCH_ENVIRONMENT)
	$(WITH_TORCH) -m pytest -p torch_jobs tests/frameworks/$* $(PYTEST_FLAGS)

$(TORCH_TESTS:=-quick): test-%-quick: python $(TORCH_ENVIRONMENT)
	$(WITH_TORCH) -m pytest -p torch_jobs tests/frameworks/$* -m 'not slow' $(PYTEST_FLAGS)

bench-checkpoints: python $(TORCH_ENVIRONMENT)
	@$(WITH_TORCH) tests/bench/checkpoints.py $(BENCH_FLAGS)
