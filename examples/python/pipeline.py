"""Pipeline stages exchange activations and gradients, whose shapes change every step.

    torchrun --nproc_per_node 3 pipeline.py

torchrun only starts the stages and passes their addresses; there is no process group. In the last
step the first stage raises an exception, and the last stage prints where.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import tensord
import torch
import torch.distributed
from model import LAYERS, POSITIONS, Transformer, random_tokens
from torch import nn

STEPS, MICROBATCHES = 4, 3
Result = TypeVar("Result")


class Stage(nn.Module):
    def __init__(self, model: Transformer, number: int, count: int) -> None:
        super().__init__()
        self.embedding = model.embedding if number == 0 else nn.Identity()
        self.layers = model.layers[LAYERS * number // count : LAYERS * (number + 1) // count]
        self.head = model.head if number == count - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def batches(step: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Inputs and targets, of a shape that later stages cannot know beforehand."""
    for micro in range(MICROBATCHES):
        seed = step * MICROBATCHES + micro
        tokens = random_tokens(seed, 1 + seed % 4, 5 + 7 * seed % (POSITIONS - 5))
        yield micro, tokens[:, :-1], tokens[:, 1:]


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()) / MICROBATCHES


def train(module: nn.Module, run_step: Callable[[int], Result]) -> list[Result]:
    optimiser = torch.optim.SGD(module.parameters(), lr=0.1)
    results = []
    for step in range(STEPS):
        optimiser.zero_grad()
        results.append(run_step(step))
        optimiser.step()
    return results


def single_process() -> list[list[float]]:
    model = Transformer()

    def run_step(step: int) -> list[float]:
        losses = [loss_of(model(inputs), targets) for _, inputs, targets in batches(step)]
        for loss in losses:
            loss.backward()
        return [loss.item() for loss in losses]

    return train(model, run_step)


def run_step(
    td: tensord.Client, stage: Stage, before: str | None, after: str | None, step: int
) -> list[float]:
    """`before` and `after` are the neighbours' hosts. The last stage returns the losses."""
    passes = []
    with td.producing("activations/", step):
        for micro, x, targets in batches(step):
            if before:
                x = td.receive(before, f"activations/{micro}", step).requires_grad_()
            y = stage(x)
            if after:
                td.publish(f"activations/{micro}", y, step)
            passes.append((x, y if after else loss_of(y, targets)))
    with td.producing("gradients/", step):
        for micro, (x, y) in enumerate(passes):
            y.backward(td.receive(after, f"gradients/{micro}", step) if after else None)
            if before:
                td.publish(f"gradients/{micro}", x.grad, step)
    return [] if after else [loss.item() for _, loss in passes]


def run_stage(td: tensord.Client, number: int, hosts: list[str]) -> None:
    stage = Stage(Transformer(), number, len(hosts))
    before, _, after = [None, *hosts, None][number : number + 3]
    losses = train(stage, lambda step: run_step(td, stage, before, after, step))
    if not after:
        assert losses == single_process()
        print(f"the same {STEPS * MICROBATCHES} losses as one process, last {losses[-1][-1]:.6f}")
    if not before:
        stage.layers[0].mlp.down = nn.Linear(7, 7)  # the fault: a layer of the wrong size
    try:
        run_step(td, stage, before, after, STEPS)
    except (RuntimeError, tensord.Error) as error:
        if not after:
            print(f"the last stage was told:\n{error}", flush=True)


def main() -> None:
    store, rank, count = next(torch.distributed.rendezvous("env://"))
    with tensord.private_daemon() as daemon, daemon.connect(process=f"stage {rank}") as td:
        run_stage(td, rank, td.addresses(store, rank=rank, ranks=count))
        # A private daemon ends with its stage, so each stays until the next has heard.
        if rank < count - 1:
            store.wait([f"done/{rank + 1}"])
        store.set(f"done/{rank}", "")


if __name__ == "__main__":
    main()
