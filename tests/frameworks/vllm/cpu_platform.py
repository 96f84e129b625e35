"""vLLM's CPU platform, less everything that is compiled."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform as AnyPlatform


class Platform(CpuPlatform):
    simple_compile_backend = "eager"
    get_device_communicator_cls = AnyPlatform.get_device_communicator_cls

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "cpu_attention.Backend"

    @classmethod
    def check_and_update_config(cls, config):
        config.compilation_config.level, config.compilation_config.custom_ops = 0, ["none"]
        super().check_and_update_config(config)
        config.cache_config.cpu_kvcache_space_bytes = 16 << 20
        config.parallel_config.worker_cls = "cpu_worker.Worker"
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # which imports vLLM only once
