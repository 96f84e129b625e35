"""tensord as a backend of torch.distributed.

    import tensord.distributed
    dist.init_process_group("tensord")

Sends, receives and broadcasts go through tensord, and their errors name the other rank and its
line. All other collectives are Gloo's, or for CUDA tensors NCCL's.
"""

import torch.distributed as dist

from ._group import NAME, Group

__all__ = ["register"]


def register() -> None:
    """Importing this module calls it. So does PyTorch, as the entry point of the backend."""
    dist.Backend.register_backend(NAME, Group, extended_api=True, devices=["cpu", "cuda"])


register()
