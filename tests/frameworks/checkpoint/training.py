"""A model and its optimizer, in one process or sharded over a job."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensord.checkpoint import Reader, Writer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel
from torch.utils._pytree import tree_map


def mesh(*shape, **options):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), **options)


def whole(model):
    pass


def fsdp(model):
    fully_shard(model, mesh=mesh())


def tensor_parallel(model, over=None):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, over or mesh(), plan)


def fsdp_and_tensor_parallel(model):
    both = mesh(2, 2, mesh_dim_names=("data", "tensor"))
    tensor_parallel(model, both["tensor"])
    fully_shard(model, mesh=both["data"])


class Training:
    """All ranks take the same batch, so their mean gradient is that of one process."""

    def __init__(self, layout=whole, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        layout(self.model)
        self.optimizer, self.step = torch.optim.Adam(self.model.parameters(), lr=0.1), 0

    def train_until(self, step):
        for self.step in range(self.step + 1, step + 1):  # noqa: B020
            batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(self.step)).double()
            (self.model(batch) - batch[:, :1]).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def save(self, td, how=dcp.save, **options):
        return how(self.state(), storage_writer=Writer(td, "ck", self.step, **options))

    def load(self, td, hosts, step=None):
        state = self.state()
        dcp.load(state, storage_reader=Reader(td, hosts, "ck", step))
        model, optimizer, self.step = state["model"], state["optimizer"], state["step"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        return self

    def values(self):
        """The weights and the optimizer's moments, whole."""
        state = self.state()
        tensors = {"model": state["model"], "moments": state["optimizer"]["state"]}
        return tree_map(lambda x: x.full_tensor() if isinstance(x, DTensor) else x.clone(), tensors)
