"""A CPU worker with one of the layouts of the cache, which $CACHE_LAYOUT names."""

import os
from pathlib import Path

from layouts import LAYOUTS
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu_worker import Worker as GpuWorker


class Worker(CPUWorker):
    execute_model = GpuWorker.execute_model  # the CPU's drops the reports of ranks above 0

    def init_device(self):
        port = self.distributed_init_method.rpartition(":")[2]
        self.distributed_init_method = (Path.home() / f"store-{os.getpgrp()}-{port}").as_uri()
        super().init_device()
        self.model_runner._reshape_kv_cache_tensors = self._lay_out

    def _lay_out(self, config, raw):
        (group,) = config.kv_cache_groups
        spec, layout = group.kv_cache_spec, LAYOUTS[os.environ["CACHE_LAYOUT"]]
        layers = layout(len(raw), config.num_blocks, spec.num_kv_heads, spec.head_size)
        modules = self.vllm_config.compilation_config.static_forward_context
        for name, layer in zip(raw, layers):
            modules[name].impl.keys_and_values = layer.keys_and_values
        return {name: layer.cache for name, layer in zip(raw, layers)}
