"""A 1F1B pipeline as users write it. Usage: stages.py BACKEND FOLDER [FAILING_RANK [SLOW_RANK]]"""

import sys
import time
from pathlib import Path

import tensord.distributed  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

MICROBATCHES = 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(8, 8), 0
        self.fails = self.is_slow = False

    def forward(self, x):
        self.calls += 1
        if self.fails and self.calls == 3:
            raise ArithmeticError("this block has broken")  # breaks
        if self.is_slow and self.calls == 2:
            time.sleep(8)  # the other stage, and its daemon, are gone by the time this one asks
        return self.linear(x).tanh()


def problem(stages):
    torch.manual_seed(0)
    return [Block() for _ in range(stages)], torch.randn(2, 16, 8), torch.randn(2, 16, 8)


def main(backend, folder, failing_rank=None, slow_rank=None):
    dist.init_process_group(backend)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    blocks, inputs, targets = problem(ranks)
    blocks[rank].fails, blocks[rank].is_slow = failing_rank == str(rank), slow_rank == str(rank)
    stage = PipelineStage(blocks[rank], rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=nn.functional.mse_loss)
    gradients = []
    for x, target in zip(inputs, targets):
        blocks[rank].zero_grad()
        schedule.step(x) if rank == 0 else schedule.step(target=target)
        gradients.append([each.grad.clone() for each in blocks[rank].parameters()])
    torch.save(gradients, Path(folder, f"{rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
