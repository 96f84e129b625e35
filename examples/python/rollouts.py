"""Rollout workers that come and go feed a trainer through a queue.

The policy chooses one arm of a bandit. One worker leaves when it is done, one is killed, and one
joins late. A first trainer is killed with an item in its hands. Private daemons stand in for the
three hosts.
"""

import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
from typing import Any

import numpy as np
import tensord

PAYOUTS = np.array([0.1, 0.3, 0.9, 0.2])
BATCH, MAX_UNREAD, PATIENCE = 64, 4, 600


def chances(logits: Any) -> Any:
    return np.exp(logits) / np.exp(logits).sum()


def work(name: str, socket: str, trainer: str, batches: int | None) -> None:
    rng = np.random.default_rng(list(name.encode()))
    with tensord.connect(socket) as td:
        for number in itertools.islice(itertools.count(), batches):
            logits = td.receive(trainer, "policy", newest=True, timeout=PATIENCE)
            arms = rng.choice(len(PAYOUTS), BATCH, p=chances(logits))
            rewards = rng.random(BATCH) < PAYOUTS[arms]
            batch = {"worker": name, "number": number, "arms": arms, "rewards": rewards}
            td.push("rollouts", batch, max_unread=MAX_UNREAD)  # waits if the trainer is behind


def crash(socket: str, hosts: list[str]) -> None:
    td = tensord.connect(socket)
    got = td.pull(hosts, "rollouts", timeout=PATIENCE, details=True, confirm=False)
    print("a trainer dies holding batch {number} of {worker}".format(**got.value), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


class Trainer:
    def __init__(self, td: tensord.Client, hosts: list[str]) -> None:
        self.td, self.hosts, self.step = td, hosts, 0
        self.logits = np.zeros(len(PAYOUTS))
        self.seen: dict[str, list[int]] = collections.defaultdict(list)
        td.publish("policy", self.logits, keep=True)

    def train(self, wait: bool = True) -> None:
        got = self.td.pull(
            self.hosts, "rollouts", wait=wait, timeout=PATIENCE, details=True, confirm=False
        )
        batch = got.value
        advantages = batch["rewards"] - batch["rewards"].mean()
        self.logits += np.bincount(batch["arms"], advantages, len(PAYOUTS)) / BATCH
        self.seen[batch["worker"]].append(batch["number"])
        self.step += 1
        self.td.publish("policy", self.logits, self.step, keep=True, keep_last=4)
        got.confirm()  # only now does the item leave its producer's host


def main(stack: contextlib.ExitStack) -> None:
    home, *others = (stack.enter_context(tensord.private_daemon()) for _ in range(3))
    hosts = [each.address for each in others]
    trainer = Trainer(stack.enter_context(home.connect()), hosts)

    def start(job: Any, *arguments: Any) -> Any:
        process = multiprocessing.get_context("spawn").Process(target=job, args=arguments)
        process.start()
        stack.callback(process.kill)
        return process

    start(work, "brief", others[0].socket, home.address, 12)
    doomed = start(work, "doomed", others[0].socket, home.address, None)
    start(crash, home.socket, hosts).join()
    while len(trainer.seen["doomed"]) < 10:
        trainer.train()
    doomed.kill()
    doomed.join()

    start(work, "late", others[1].socket, home.address, 30)
    while len(trainer.seen["brief"]) < 12 or len(trainer.seen["late"]) < 30:
        trainer.train()
    with contextlib.suppress(tensord.NotFoundError):
        while True:
            trainer.train(wait=False)  # on what the killed worker left behind

    for worker, numbers in sorted(trainer.seen.items()):
        assert sorted(numbers) == list(range(len(numbers)))
        print(f"{worker}: {len(numbers)} batches, none lost and none twice")
    print(f"after {trainer.step} steps the best arm is {trainer.logits.argmax()}")


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
