"""A .safetensors checkpoint reaches 8 hosts, while its source sends it about once.

Private daemons stand in for the hosts, and threads for the jobs on them.
"""

import contextlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensord
import torch
from model import Transformer, random_tokens
from tensord.daemon import program

READERS, WIDTH = 8, 128


def tensorctl(daemon: tensord.Daemon, *arguments: str | Path) -> None:
    subprocess.run([program("tensorctl"), "--socket", daemon.socket, *arguments], check=True)


def save_checkpoint(daemon: tensord.Daemon, model: Transformer, path: Path) -> None:
    """What safetensors.torch.save_file would do."""
    with daemon.connect() as td:
        td.publish("to-disk", model.state_dict())
    tensorctl(daemon, "get", "local", "to-disk", "-o", path)


def load(daemon: tensord.Daemon, source: str, hosts: list[str]) -> object:
    """What the job on each host does."""
    with daemon.connect() as td:
        return td.receive_broadcast(source, "checkpoint", hosts=hosts)


def main(stack: contextlib.ExitStack) -> None:
    source, *readers = (stack.enter_context(tensord.private_daemon()) for _ in range(1 + READERS))
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.safetensors")
    original = Transformer(WIDTH, seed=1)
    save_checkpoint(source, original, path)

    tensorctl(source, "put", "checkpoint", path, "--readers", str(READERS))
    hosts = [reader.address for reader in readers]
    with ThreadPoolExecutor(READERS) as jobs:
        states = list(jobs.map(lambda reader: load(reader, source.address, hosts), readers))

    tokens = random_tokens(0, 2, 16)
    for state in states:
        model = Transformer(WIDTH, seed=2)
        model.load_state_dict(state)
        assert torch.equal(model(tokens), original(tokens))
    print(f"{len(states)} hosts give the same output as the original")

    with source.connect() as td:
        counters = td.status()["counters"]
    ratio = (counters["tcp_sent_bytes"] + counters["rdma_sent_bytes"]) / path.stat().st_size
    assert ratio <= 2
    print(f"the source sent {ratio:.2f} times the file's size")


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
