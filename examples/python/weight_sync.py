"""An FSDP2 trainer syncs its weights each step to tensor-parallel inference workers.

That is one `publish` and one `subscribe`. The trainer has three ranks on two hosts. It is killed,
and starts again from an earlier step with two ranks. Private daemons stand in for the hosts.
It needs PyTorch 2.6 or later.
"""

import contextlib
import hashlib
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import tensord
import torch
import torch.distributed as dist
from model import Transformer, random_tokens
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORKERS, PATIENCE = 2, 600


def digest(model: torch.nn.Module) -> str:
    """Of all the weights in bfloat16, which PyTorch gathers here without tensord."""
    found = hashlib.sha256()
    for weight in model.state_dict().values():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        found.update(whole.bfloat16().view(torch.int16).numpy().tobytes())
    return found.hexdigest()[:16]


def train(td: tensord.Client, steps: range, reports: Any, served: Any) -> None:
    model, mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in steps:
        tokens = random_tokens(100 * step + dist.get_rank(), 2, 9)
        optimiser.zero_grad()
        logits = model(tokens[:, :-1]).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten()).backward()
        optimiser.step()

        td.publish("policy", model.state_dict(), step, keep=True, keep_last=2, dtype=torch.bfloat16)

        report = step, digest(model)
        if dist.get_rank() == 0:
            reports.put(report)
            served.acquire()  # as an on-policy trainer waits for rollouts


def serve(td: tensord.Client, hosts: list[str], reports: Any) -> None:
    model, mesh = Transformer(seed=1).bfloat16(), init_device_mesh("cpu", (WORKERS,))
    for layer in model.layers:
        parallelize_module(layer.mlp, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    td.share(model)  # so that the bytes land in the parameters with no copy

    for got in td.subscribe(hosts, "policy", out=model):
        with torch.no_grad():
            assert model(random_tokens(0, 1, 8)).isfinite().all()
        reports.put((got.step, digest(model)))


def run_rank(
    job: Callable[..., None], store: str, rank: int, sockets: list[str], *more: Any
) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=len(sockets))
    with tensord.connect(sockets[rank]) as td:
        job(td, *more)


def main(stack: contextlib.ExitStack) -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    first, second, third = (stack.enter_context(tensord.private_daemon()) for _ in range(3))
    serving = context.Queue()

    @contextlib.contextmanager
    def running(job: Callable[..., None], hosts: list[tensord.Daemon], *more: Any) -> Any:
        """One rank on each of `hosts`, until they are killed at the end of the block."""
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as ranks:
            for rank in range(len(hosts)):
                arguments = job, f"{folder}/store", rank, [each.socket for each in hosts], *more
                process = context.Process(target=run_rank, args=arguments)
                process.start()
                ranks.callback(process.kill)
            yield

    with running(serve, [third] * WORKERS, [second.address, first.address], serving):
        for hosts, steps in ([first, first, second], range(1, 5)), ([second, first], range(2, 4)):
            print(f"a trainer of {len(hosts)} ranks starts at step {steps[0]}")
            # New ones for each trainer, since a killed process can leave a queue locked.
            trained, served = context.Queue(), context.Semaphore(0)
            with running(train, hosts, steps, trained, served):
                for step in steps:
                    expected = trained.get(timeout=PATIENCE)
                    for _ in range(WORKERS):
                        assert serving.get(timeout=PATIENCE) == expected
                    print(f"step {step}: bit for bit on {WORKERS} workers, {expected[1]}")
                    if step != steps[-1]:
                        served.release()


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
