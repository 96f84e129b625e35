"""Ranks 2 and 3 hold an FSDP2 model, and ranks 0 and 1 want it tensor-parallel."""

import functools
import time

import tensord
import torch
import torch.distributed as dist
from rank import IS_READER, PEER, RANK, SOCKET, serve, steps, verify
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel
from training import Block, transformer

TRAINER = 2
workers, trainers = dist.new_group([0, 1]), dist.new_group([2, 3])
fan_out = dist.new_group([0, 1, TRAINER])
mesh = DeviceMesh.from_group(workers if IS_READER else trainers, "cpu")
td = tensord.connect(SOCKET)


@functools.cache
def sharded_state():
    model = transformer().bfloat16()
    for block in filter(lambda each: isinstance(each, Block), model):
        if IS_READER:
            plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "up")}
            plan |= {name: parallel.RowwiseParallel() for name in ("o", "down")}
            parallel.parallelize_module(block, mesh, plan)
        else:
            fully_shard(block, mesh=mesh)
    state = (model if IS_READER else fully_shard(model, mesh=mesh)).state_dict()
    return state, {key: local(each).clone() for key, each in state.items() if IS_READER}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@functools.cache
def buffer_for(shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def by_gloo(state):
    for each in state.values():
        whole = buffer_for(each.shape) if IS_READER else each.full_tensor()
        if RANK <= TRAINER:
            dist.broadcast(whole, TRAINER, fan_out)
        if IS_READER:
            is_cut = isinstance(each, DTensor)
            local(each).copy_(whole.chunk(2, each.placements[0].dim)[RANK] if is_cut else whole)


def by_tensord(state):
    if IS_READER:
        td.receive([PEER], "policy", next(steps), out=state)
    else:
        td.publish("policy", state, next(steps), readers=2, group=trainers)


def reshard(count, way):
    (state, wanted), seconds = sharded_state(), 0
    for _ in range(count):
        for key in wanted:
            local(state[key]).zero_()
        dist.barrier()
        start = time.perf_counter()
        globals()[f"by_{way}"](state)
        dist.barrier()
        seconds += time.perf_counter() - start
        for key, each in wanted.items():
            verify(local(state[key]), each)
    return {"seconds": seconds / count}


if __name__ == "__main__":
    serve(globals())
