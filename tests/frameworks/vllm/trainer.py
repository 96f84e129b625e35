"""One rank of an FSDP2 job. It publishes each step, and goes on when the test says so."""

import sys
from pathlib import Path

import tensord
import torch
import torch.distributed as dist
from tiny_llama import new_model, prompt
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
model, mesh = new_model(2), init_device_mesh("cpu", (2,))
model.model.layers[0].requires_grad_(False)  # so that a delta has something to save
for module in *model.model.layers, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

with tensord.connect() as td:
    for step, _ in enumerate(sys.stdin):
        batch = torch.tensor([prompt(100 + 2 * step + rank, 32)])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        whole = {key: each.full_tensor() for key, each in model.state_dict().items()}
        torch.save(whole, folder / f"step-{step}-rank-{rank}.pt")
        td.publish("policy", model.state_dict(), step, keep=True, keep_last=2, delta=True)
