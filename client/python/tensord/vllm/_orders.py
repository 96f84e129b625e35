"""What the connector's scheduler tells its workers, and the settings that both read."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)

import tensord

from ._lease import Lease

REPORTS_LOAD_ERRORS = hasattr(KVConnectorBase_V1, "get_block_ids_with_load_errors")
# Where vLLM has no such report, each rank also reports a good pull under this suffix.
SUCCEEDED = "/succeeded"


class Move(NamedTuple):
    """Blocks to lend or to pull: those from `first` on, among the `total` that hold `prompt`."""

    tag: str  # what a worker reports when it has ended
    lease: Lease
    blocks: list[int]
    first: int
    total: int
    prompt: str


@dataclass
class Orders(KVConnectorMetadata):
    lend: list[Move] = field(default_factory=list)
    pull: list[Move] = field(default_factory=list)
    cancel: list[str] = field(default_factory=list)  # tags of pulls


def seconds_of(config: Any, key: str) -> float:
    value = config.kv_transfer_config.get_from_extra_config(key, 30)
    try:
        if 0 < float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise tensord.InvalidArgumentError(f"{key} is a number of seconds above 0, not {value!r}")


def roster_name(config: Any) -> str:
    """Under this name, rank 0 tells the scheduler the daemons of all ranks."""
    return f"vllm/roster/{config.kv_transfer_config.engine_id}"
