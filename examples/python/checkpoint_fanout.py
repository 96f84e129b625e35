"""A .safetensors checkpoint reaches 8 hosts, while its source sends it about once.

Private daemons stand in for the hosts, and threads for the jobs on them.
"""

import contextlib
import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensord
import torch
from model import Transformer, random_tokens

READERS, WIDTH = 8, 128


def save_checkpoint(td: tensord.Client, model: Transformer, path: Path) -> None:
    """What safetensors.torch.save_file would do."""
    td.receive(td.publish("to-disk", model.state_dict()), out=tensord.File(path))


def load(daemon: tensord.Daemon, model: Transformer, source: str, hosts: list[str]) -> None:
    """What the job on each host does."""
    with daemon.connect() as td:
        td.receive_broadcast(source, "checkpoint", hosts=hosts, out=model.state_dict())


def main(stack: contextlib.ExitStack) -> None:
    source, *readers = (stack.enter_context(tensord.private_daemon()) for _ in range(1 + READERS))
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.safetensors")
    original = Transformer(WIDTH, seed=1)
    with source.connect() as td:
        save_checkpoint(td, original, path)
        td.publish("checkpoint", tensord.File(path), readers=READERS)

    hosts = [reader.address for reader in readers]
    models = [Transformer(WIDTH, seed=2) for _ in readers]
    with ThreadPoolExecutor(READERS) as jobs:
        list(jobs.map(functools.partial(load, source=source.address, hosts=hosts), readers, models))

    tokens = random_tokens(0, 2, 16)
    assert all(torch.equal(model(tokens), original(tokens)) for model in models)
    print(f"{len(models)} hosts give the same output as the original")

    with source.connect() as td:
        counters = td.status()["counters"]
    ratio = (counters["tcp_sent_bytes"] + counters["rdma_sent_bytes"]) / path.stat().st_size
    assert ratio <= 2
    print(f"the source sent {ratio:.2f} times the file's size")


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
