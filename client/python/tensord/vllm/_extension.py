"""`--worker-extension-cls tensord.vllm.Weights`."""

from __future__ import annotations

from typing import Any

from vllm.config import set_current_vllm_config

import tensord

from . import _prefix_cache, _receiver
from ._ranks import Ranks
from ._source import Source


class Weights:
    """vLLM makes this a base class of its workers."""

    def receive_weights(
        self: Any, hosts: Any = None, name: Any = None, step: Any = None, **options: Any
    ) -> dict[str, Any]:
        """For `collective_rpc`. Returns this rank's `step`, `moved_bytes` and `saved_bytes`.

        Without a `step` it takes the highest. The other options are `timeout` and `offer`.
        """
        ranks = Ranks.of_engine()
        try:
            if self.vllm_config.cache_config.enable_prefix_caching and not _prefix_cache.is_watched:
                raise tensord.FailedPreconditionError(
                    "vLLM has not loaded the plug-in 'tensord', which resets the prefix cache: "
                    "install the package with pip, and name it in VLLM_PLUGINS if that is set"
                )
            source = Source.of({"hosts": hosts, "name": name, "step": step, **options})
            model, config = self.model_runner.get_model(), self.vllm_config.model_config
            with set_current_vllm_config(self.vllm_config):
                return _receiver.of_worker().load(model, config, source, is_update=True)
        except tensord.Error as error:
            # vLLM stops at the first rank that raises, and would take the answers of later ranks
            # for those of its next call.
            if ranks.rank == ranks.count - 1:
                raise
            return {"error": str(error)}
