# Checks against current releases, which micromamba fetches from conda-forge into a cache.
MICROMAMBA ?= micromamba
CONDA_PREFIX_DIR ?= $(CACHE)/conda
RDMA_CORE_DIR ?= $(CACHE)/rdma-core
JAX_DIR ?= $(CACHE)/jax
CONDA_PACKAGES := python=3.12 numpy pip pytest pytorch-cpu ray-core ruff safetensors setuptools

# $(call conda_environment,FOLDER,PACKAGES) installs them, unless they are all there.
define conda_environment
for package in $(2); do ls "$(1)"/conda-meta/$${package%=*}-[0-9]*.json >/dev/null 2>&1 || { \
	test -d "$(1)/conda-meta" && action=install || action=create; \
	exec $(MICROMAMBA) $$action -q -y -p "$(1)" --override-channels -c conda-forge $(2); }; done
endef

.PHONY: conda-environment jax-environment rdma-core-environment lint-python test-rdma-core \
	test-symbolize-conda
conda-environment:
	@$(call conda_environment,$(CONDA_PREFIX_DIR),$(CONDA_PACKAGES))

jax-environment:
	@export CONDA_OVERRIDE_CUDA=; $(call conda_environment,$(JAX_DIR),python=3.12 jax pytest)

rdma-core-environment:
	@$(call conda_environment,$(RDMA_CORE_DIR),rdma-core)

test-python-conda bench-queues: conda-environment
test-python-jax: jax-environment

test-symbolize-conda: conda-environment
	@TORCH_PYTHON=$(CONDA_PREFIX_DIR)/bin/python $(MAKE) symbolize-tests

lint-python: conda-environment
	@$(CONDA_PREFIX_DIR)/bin/ruff check --quiet
	@$(CONDA_PREFIX_DIR)/bin/ruff format --check --quiet

# Only the verbs headers are taken, so that OpenSSL and the rest stay Debian's.
RDMA_CORE_BUILD := $(abspath $(BUILD)/rdma-core)
test-rdma-core: rdma-core-environment
	@mkdir -p $(RDMA_CORE_BUILD)/include
	@ln -sf $(addprefix $(RDMA_CORE_DIR)/include/,infiniband rdma) $(RDMA_CORE_BUILD)/include
	@$(MAKE) BUILD=$(RDMA_CORE_BUILD) CFLAGS=-Og CPPFLAGS='-isystem $(RDMA_CORE_BUILD)/include' \
		$(RDMA_CORE_BUILD)/tensord
	@$(RDMA_CORE_BUILD)/tensord --check --quiet
	@echo "built against $$(basename $(RDMA_CORE_DIR)/conda-meta/rdma-core-*.json .json)"
