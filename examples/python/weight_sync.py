"""A trainer syncs its weights each step to two inference workers with another sharding.

The trainer's weights lie on three hosts, split by rows. The workers are tensor-parallel: each has
half the rows of `up` and half the columns of `down`. One worker is killed and rejoins, and then
the trainer rolls back. Private daemons stand in for the five hosts.
"""

import contextlib
import copy
import multiprocessing
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import tensord
import torch
from model import WIDTH, FeedForward

TRAINER_HOSTS, WORKERS = 3, 2
PROBE = torch.linspace(-1, 1, 4 * WIDTH).view(4, WIDTH)

Checkpoint = tuple[int, dict[str, Any], dict[str, Any]]
Models = dict[tuple[int, int], FeedForward]  # by run and step


def slices_of(rank: int) -> dict[str, Any]:
    size = 4 * WIDTH // WORKERS
    mine = slice(rank * size, (rank + 1) * size)
    return {"up.weight": mine, "up.bias": mine, "down.weight": np.s_[:, mine], "down.bias": ...}


def serve(rank: int, socket: str, trainers: list[str], orders: Connection) -> None:
    """An inference worker. Each order is the oldest step that it may serve."""
    with tensord.connect(socket) as td:
        weights = None
        while (oldest := orders.recv()) is not None:
            # Only this rank's bytes move, and after the first time straight into its weights.
            weights, step, run, _ = td.gather(
                trainers, "weights", oldest, newest=True, dim=0, index=slices_of(rank),
                out=weights, details=True,
            )  # fmt: skip
            hidden = (PROBE @ weights["up.weight"].T + weights["up.bias"]).relu()
            part = hidden @ weights["down.weight"].T + weights["down.bias"] / WORKERS
            arrays = {key: tensor.numpy() for key, tensor in weights.items()}
            orders.send((int(run), step, arrays, part.numpy()))


class Trainer:
    def __init__(self, hosts: Sequence[tensord.Client] = ()) -> None:
        torch.manual_seed(0)
        self.model, self.hosts = FeedForward(WIDTH), hosts
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.run = self.step = 0

    def train(self) -> list[tensord.Ref]:
        self.step += 1
        generator = torch.Generator().manual_seed(1000 * self.run + self.step)
        x = torch.randn(16, WIDTH, generator=generator)
        self.optimiser.zero_grad()
        (self.model(x) - x.sin()).square().mean().backward()
        self.optimiser.step()
        return self.publish()

    def publish(self) -> list[tensord.Ref]:
        """Snapshots, so the optimiser need not wait for anyone. The last two steps are kept."""
        refs = []
        for rank, td in enumerate(self.hosts):
            state = self.model.state_dict()
            shard = {key: tensor.chunk(len(self.hosts))[rank] for key, tensor in state.items()}
            run = str(self.run).encode()
            refs.append(
                td.publish("weights", shard, self.step, keep=True, keep_last=2, metadata=run)
            )
        return refs

    def checkpoint(self) -> Checkpoint:
        return copy.deepcopy((self.step, self.model.state_dict(), self.optimiser.state_dict()))

    def roll_back(self, checkpoint: Checkpoint) -> None:
        """Clears every host first: the dead run's steps are higher, and would count as newest."""
        for td in self.hosts:
            td.clear("weights")
        self.run += 1
        self.step, model, optimiser = checkpoint
        self.model.load_state_dict(model)
        self.optimiser.load_state_dict(optimiser)
        self.publish()


class Worker:
    def __init__(self, rank: int, daemon: tensord.Daemon, trainers: list[str]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self.rank = rank
        self.orders, theirs = context.Pipe()
        arguments = rank, daemon.socket, trainers, theirs
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        self.process.start()
        theirs.close()

    def check(self, expected: Models) -> tuple[int, int, Any]:
        """Compares the answer to the last order with the single-process run."""
        run, step, weights, part = self.orders.recv()
        state = expected[run, step].state_dict()
        for key, index in slices_of(self.rank).items():
            assert np.array_equal(weights[key], state[key][index].numpy()), key
        return run, step, part


def single_process() -> Models:
    """The model at every step of both runs, with no tensord."""
    trainer, models = Trainer(), {}
    for _ in range(9):
        trainer.train()
        models[0, trainer.step] = copy.deepcopy(trainer.model)
        if trainer.step == 3:
            checkpoint = trainer.checkpoint()
    trainer.roll_back(checkpoint)
    for _ in range(4):
        models[1, trainer.step] = copy.deepcopy(trainer.model)
        trainer.train()
    return models


def sync(
    trainer: Trainer, workers: list[Worker], expected: Models, oldest: int | None = None
) -> None:
    for worker in workers:
        worker.orders.send(trainer.step if oldest is None else oldest)
    answers = [worker.check(expected) for worker in workers]
    assert all(answer[:2] == (trainer.run, trainer.step) for answer in answers)
    if len(workers) == WORKERS:
        output = torch.from_numpy(sum(part for _, _, part in answers))
        torch.testing.assert_close(output, expected[trainer.run, trainer.step](PROBE).detach())
    print(f"run {trainer.run} step {trainer.step}: exact on {len(workers)} of {WORKERS} workers")


def main(stack: contextlib.ExitStack) -> None:
    daemons = [
        stack.enter_context(tensord.private_daemon()) for _ in range(TRAINER_HOSTS + WORKERS)
    ]
    hosts = [stack.enter_context(daemon.connect()) for daemon in daemons[WORKERS:]]
    addresses = [td.address for td in hosts]
    expected, trainer = single_process(), Trainer(hosts)
    steady, doomed = (Worker(rank, daemons[rank], addresses) for rank in range(WORKERS))

    for _ in range(3):
        trainer.train()
        sync(trainer, [steady, doomed], expected)
    checkpoint = trainer.checkpoint()

    doomed.orders.send(trainer.step + 1)
    doomed.process.kill()
    print("killed worker 1")
    for _ in range(2):
        trainer.train()
        sync(trainer, [steady], expected)

    rejoined = Worker(1, daemons[1], addresses)
    rejoined.orders.send(0)
    for _ in range(3):
        trainer.train()
        sync(trainer, [steady], expected)
    print(f"worker 1 rejoined with the exact weights of step {rejoined.check(expected)[1]}")
    dead_refs = trainer.train()
    sync(trainer, [steady, rejoined], expected)

    trainer.roll_back(checkpoint)
    print(f"rolled back to step {trainer.step}")
    sync(trainer, [steady, rejoined], expected, oldest=0)
    for _ in range(3):
        trainer.train()
        sync(trainer, [steady, rejoined], expected, oldest=0)
    stale = hosts[0].gather_async(dead_refs, dim=0).exception()
    assert isinstance(stale, tensord.NotFoundError)
    print("the dead run's weights are gone")

    with daemons[0].connect() as td:
        assert not td.failures()["failures"]
    print("worker 0 saw no failure")
    for worker in steady, rejoined:
        worker.orders.send(None)
        worker.process.join()


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
