# The vLLM plug-in on the real vLLM, on CPU. `make test-vllm-quick` is the smallest form.
VLLM_DIR ?= $(CACHE)/vllm
VLLM_RELEASE := vllm=0.10.2 compressed-tensors
VLLM_NEEDS := python=3.11 pytorch=2.8.0=cpu_generic* transformers=4.57 pytest \
	aiohttp blake3 cachetools cbor2 cloudpickle diskcache einops fastapi gguf lark loguru msgspec \
	numba=0.61.2 openai=1.109.1 openai-harmony partial-json-parser pillow prometheus_client \
	protobuf psutil py-cpuinfo pybase64 pydantic python-json-logger python-multipart pyzmq regex \
	requests scipy sentencepiece setproctitle tiktoken uvicorn uvloop watchfiles
VLLM_TEST = $(PYTHON_TEST) $(VLLM_DIR)/bin/python -m pytest tests/frameworks/vllm $(PYTEST_FLAGS)

.PHONY: vllm-environment test-vllm test-vllm-quick

# conda-forge builds vLLM only for CUDA, with pins that do not solve. Its Python code needs none
# of that, so it is installed by its address, which skips the solver.
vllm-environment:
	@set -ef; test ! -d $(VLLM_DIR)/lib/python3.11/site-packages/vllm || exit 0; \
	forge='--override-channels -c conda-forge'; \
	CONDA_OVERRIDE_CUDA= $(MICROMAMBA) create -q -y -p $(VLLM_DIR) $$forge $(VLLM_NEEDS); \
	{ echo @EXPLICIT; for package in $(VLLM_RELEASE); do \
		$(MICROMAMBA) search --json $$forge $$package | grep -m 1 -o 'https[^"]*\.conda'; \
	done; } >$(VLLM_DIR)/unsolved.txt; \
	$(MICROMAMBA) install -q -y -p $(VLLM_DIR) -f $(VLLM_DIR)/unsolved.txt

test-vllm: python vllm-environment
	$(VLLM_TEST)

test-vllm-quick: python vllm-environment
	$(VLLM_TEST) -m 'not thorough'
