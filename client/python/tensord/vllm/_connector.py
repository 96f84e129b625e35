"""vLLM's KV connector interface. vLLM makes one for its scheduler, and one in each worker."""

from __future__ import annotations

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole

import tensord

from ._kv_scheduler import Scheduler
from ._kv_worker import Worker
from ._orders import REPORTS_LOAD_ERRORS, Orders
from ._ranks import Ranks


class TensordConnector(KVConnectorBase_V1):
    """Hands the KV cache from a prefill engine to a decode engine."""

    scheduler: Scheduler
    worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        newer = () if kv_cache_config is None else (kv_cache_config,)
        super().__init__(vllm_config, role, *newer)
        _check_supported(vllm_config)
        self._config, self._cache_config = vllm_config, kv_cache_config
        if role == KVConnectorRole.SCHEDULER:
            self.scheduler = Scheduler(vllm_config)
            if not REPORTS_LOAD_ERRORS:
                from . import _old_scheduler

                _old_scheduler.extend()

    def shutdown(self) -> None:
        for side in "scheduler", "worker":
            if side in vars(self):
                vars(self)[side].close()

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """Sleep unmaps the cache, which may be lent."""
        return False

    # In the scheduler

    def on_new_request(self, request: Any) -> None:
        self.scheduler.admit(request)

    def may_load_async(self, request: Any) -> bool:
        return self.scheduler.will_pull(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self.scheduler.tokens_to_pull(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self.scheduler.take_orders()

    def update_connector_output(self, connector_output: Any) -> None:
        self.scheduler.settle(connector_output)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.scheduler.finished(request, block_ids)

    # In a worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        block_count = self._cache_config and self._cache_config.num_blocks
        self.worker = Worker(self._config, kv_caches, block_count, Ranks.of_engine())

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self.worker.start(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str], set[str]]:
        return self.worker.take_finished()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self.worker.take_bad_blocks()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only when all its layers have arrived."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """Blocks are lent where they lie."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""


def _check_supported(config: Any) -> None:
    for kind in "decode", "prefill":
        if getattr(config.parallel_config, f"{kind}_context_parallel_size", 1) > 1:
            raise tensord.UnimplementedError(f"TensordConnector lacks {kind} context parallelism")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise tensord.InvalidArgumentError(
            "with --calculate-kv-scales, each engine would read the other's KV at its own scale"
        )
