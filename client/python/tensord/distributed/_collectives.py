"""The part of a process group that is Gloo's, or for CUDA tensors NCCL's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_COLLECTIVE = re.compile("gather|scatter|reduce|to_?all|barrier")  # their names vary by release


class Collectives(dist.ProcessGroup):
    """It passes each collective to a plain group with the same backends.

    Inheriting them would not do. PyTorch runs those of a Python subclass while holding the GIL,
    and then deadlocks with a Gloo thread that frees a tensor.
    """

    def __init__(self, options: Any, nccl_options: Any) -> None:
        def place(name: str) -> tuple[Any, int, int]:
            return dist.PrefixStore(name, options.store), options.group_rank, options.group_size

        super().__init__(options.group_rank, options.group_size)
        self._plain = dist.ProcessGroup(*place("plain"))
        gloo = _uncoalesced(dist.ProcessGroupGloo)(*place("gloo"), options.timeout)
        self._backends = dict.fromkeys(["cpu", "cuda"], (self.BackendType.GLOO, gloo))
        if dist.is_nccl_available() and torch.cuda.is_available():
            nccl_options = nccl_options or dist.ProcessGroupNCCL.Options()
            nccl_options._timeout = options.timeout
            nccl_options.global_ranks_in_group = options.global_ranks_in_group
            nccl_options.group_name = options.group_id
            nccl = _uncoalesced(dist.ProcessGroupNCCL)(*place("nccl"), nccl_options)
            self._backends["cuda"] = self.BackendType.NCCL, nccl
        for group in self, self._plain:
            for device, (kind, backend) in self._backends.items():
                group._register_backend(torch.device(device), kind, backend)
            group._set_default_backend(self._backends["cuda"][0])


def _uncoalesced(backend: type) -> type:
    """Or `batch_isend_irecv` would wait for NCCL's batch, which has none of the messages."""
    return type(backend.__name__, (backend,), {"supports_coalescing": False})


def _passed_on(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._plain, name)(*args, **kwargs)


for _name in filter(_COLLECTIVE.search, vars(dist.ProcessGroup)):
    setattr(Collectives, _name, _passed_on(_name))
