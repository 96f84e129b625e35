"""Resets the prefix cache after `receive_weights`.

The cache belongs to the engine's core, which a worker cannot reach. So the core watches the calls
that it passes on, and no request runs between the update and the reset.
"""

from __future__ import annotations

import functools
import os
from typing import Any

is_watched = False


def watch() -> None:
    from vllm.v1.engine.core import EngineCore

    global is_watched
    call_workers, is_watched = EngineCore.collective_rpc, True

    @functools.wraps(call_workers)
    def collective_rpc(self: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call_workers(self, method, *args, **kwargs)
        finally:
            extension = self.vllm_config.parallel_config.worker_extension_cls
            if method == "receive_weights" and extension:
                reset(self.scheduler)

    EngineCore.collective_rpc = collective_rpc


def reset(scheduler: Any) -> None:
    """Requests that have blocks keep them and go on, but no later request finds those."""
    manager = scheduler.kv_cache_manager
    holders = [each for key, each in scheduler.requests.items() if any(manager.get_block_ids(key))]
    if not holders and scheduler.reset_prefix_cache():
        return
    for block in manager.block_pool.blocks:
        manager.block_pool._maybe_evict_cached_block(block)
    for request in holders:
        # Each hash goes into the next, and the salt into the first.
        request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]
        request.cache_salt = os.urandom(16).hex()
