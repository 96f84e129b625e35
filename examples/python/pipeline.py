"""Two pipeline stages exchange activations and gradients, whose shapes change every step.

    torchrun --nproc_per_node 2 pipeline.py

torchrun only starts the stages and passes their addresses; there is no process group. In the last
step stage one raises an exception, and stage two prints where.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import tensord
import torch
import torch.distributed
from model import POSITIONS, Transformer, random_tokens
from torch import nn

STEPS, MICROBATCHES = 4, 3
Result = TypeVar("Result")


class StageOne(nn.Module):
    def __init__(self, model: Transformer) -> None:
        super().__init__()
        self.embedding, self.layers = model.embedding, model.layers[:2]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return x


def batches(step: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Inputs and targets, of a shape that stage two cannot know beforehand."""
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


def stage_one(td: tensord.Client, peer: str) -> None:
    stage = StageOne(Transformer())

    def run_step(step: int) -> None:
        outputs = []
        with td.producing("activations/", step):
            for micro, inputs, _ in batches(step):
                outputs.append(stage(inputs))
                td.publish(f"activations/{micro}", outputs[-1], step)
        for micro, output in enumerate(outputs):
            output.backward(td.receive(peer, f"gradients/{micro}", step))

    train(stage, run_step)
    stage.layers[1].mlp.down = nn.Linear(7, 7)  # the fault: a layer of the wrong size
    try:
        run_step(STEPS)
    except RuntimeError as error:
        print(f"stage one raised: {error}", flush=True)


def stage_two(td: tensord.Client, peer: str) -> None:
    model = Transformer()
    stage = nn.Sequential(*model.layers[2:], model.head)

    def run_step(step: int) -> list[float]:
        losses = []
        with td.producing("gradients/", step):
            for micro, _, targets in batches(step):
                x = td.receive(peer, f"activations/{micro}", step).requires_grad_()
                loss = loss_of(stage(x), targets)
                loss.backward()
                td.publish(f"gradients/{micro}", x.grad, step)
                losses.append(loss.item())
        return losses

    losses = train(stage, run_step)
    assert losses == single_process()
    print(f"the same {STEPS * MICROBATCHES} losses as one process, last {losses[-1][-1]:.6f}")
    try:
        td.receive(peer, "activations/0", STEPS)
    except tensord.Error as error:
        print(f"stage two was told:\n{error}", flush=True)


def main() -> None:
    store, rank, _ = next(torch.distributed.rendezvous("env://"))
    with tensord.private_daemon() as daemon, daemon.connect() as td:
        store.set(f"address/{rank}", td.address)
        (stage_one, stage_two)[rank](td, store.get(f"address/{1 - rank}").decode())
        # A private daemon ends with its stage, so stage one stays until it has been heard.
        store.set(f"done/{rank}", "")
        if rank == 0:
            store.wait(["done/1"])


if __name__ == "__main__":
    main()
