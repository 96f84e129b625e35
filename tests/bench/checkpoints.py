"""Seconds to save and load a checkpoint with tensord, beside PyTorch's FileSystemWriter.

Each rank has its rows of every tensor. They share one daemon, as they share the files, or each has
its own, as if on its own host, and then a load by columns and a replica cross TCP. The contenders
take turns, and keep their last two checkpoints. A figure is the median of the rounds, after three
that are not counted. CPU time is that of the ranks and the daemons together. Every load is checked.
Files are synced, as is PyTorch's default, and then read from the page cache.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import tensord
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensord.checkpoint import Reader, Writer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

WARM_UP = 3  # rounds, after which each save replaces an older one
KEPT = 2
COLUMNS = 1024


class Files:
    def __init__(self, folder):
        self.folder = Path(folder)

    def save(self, state, step):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(self.folder / str(step)))
        if dist.get_rank() == 0:
            shutil.rmtree(self.folder / str(step - KEPT), ignore_errors=True)

    def reader(self, step):
        return dcp.FileSystemReader(self.folder / str(step))


class Memory:
    def __init__(self, socket, name, replicas=1):
        self.td, self.name, self.replicas = tensord.connect(socket), name, replicas
        self.hosts = self.td.addresses()

    def save(self, state, step):
        writer = Writer(self.td, self.name, step, replicas=self.replicas, keep_last=KEPT)
        dcp.save(state, storage_writer=writer)

    def reader(self, step):
        return Reader(self.td, self.hosts, self.name, step)


def new_state(mesh, options, dim):
    """Element (r, c) of tensor i is i + r + c."""
    rows, state = (options.mib << 18) // options.tensors // COLUMNS, {}
    whole = torch.arange(float(rows))[:, None] + torch.arange(float(COLUMNS))
    for i in range(options.tensors):
        own = whole.chunk(options.ranks, dim)[dist.get_rank()] + i
        size = {"shape": whole.shape, "stride": whole.stride()}
        state[f"w{i}"] = DTensor.from_local(own.contiguous(), mesh, [Shard(dim)], **size)
    return state


def cost_of(daemon, action, *arguments):
    def clocks():
        dist.barrier()
        fields = Path(f"/proc/{daemon}/stat").read_text().rpartition(")")[2].split()
        daemons = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return torch.tensor([time.monotonic(), time.process_time() + daemons], dtype=torch.float64)

    start = clocks()
    action(*arguments)
    cost = clocks() - start
    dist.all_reduce(cost)
    return cost[0].item() / dist.get_world_size(), cost[1].item()


def load(contender, state, step):
    dcp.load(state, storage_reader=contender.reader(step))


def run_rank(rank, options, daemons, disk, tmpfs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{tmpfs}/store", rank=rank, world_size=options.ranks)
    socket, daemon = daemons[rank]
    mesh = init_device_mesh("cpu", (options.ranks,))
    contenders = {
        "disk": Files(disk),
        "tmpfs": Files(tmpfs),
        "tensord": Memory(daemons[0][0], "one"),
    }
    if options.ranks > 1:
        contenders["tensord, a host each"] = Memory(socket, "each")
        contenders["tensord, a host each, 2 replicas"] = Memory(socket, "twice", replicas=2)
    loads = {"load": 0, "load by columns": 1}
    states = {job: new_state(mesh, options, dim) for job, dim in loads.items()}
    sums = {job: [each.to_local().sum() for each in states[job].values()] for job in loads}
    costs = {}
    for step, (name, each) in itertools.product(
        range(WARM_UP + options.rounds), contenders.items()
    ):
        costs.setdefault(("save", name), []).append(
            cost_of(daemon, each.save, states["load"], step)
        )
        for job, state in states.items():
            for tensor in state.values():
                tensor.to_local().zero_()
            costs.setdefault((job, name), []).append(cost_of(daemon, load, each, state, step))
            assert [tensor.to_local().sum() for tensor in state.values()] == sums[job]
    if rank == 0:
        report(options, costs, ["save", *loads], contenders)
    dist.barrier()
    tensord.connect(socket).clear("")
    dist.destroy_process_group()


def report(options, costs, jobs, names):
    def median(job, name):
        return map(statistics.median, zip(*costs[job, name][WARM_UP:]))

    print(f"\n{options.mib} MiB in {options.tensors} tensors, on {options.ranks} ranks\n")
    print("| Job | Storage | Seconds | CPU seconds | First time | Speed beside tmpfs |")
    print("|---|---|--:|--:|--:|--:|")
    for job, name in itertools.product(jobs, names):
        (wall, cpu), (tmpfs, _), first = (
            median(job, name),
            median(job, "tmpfs"),
            costs[job, name][0],
        )
        print(f"| {job} | {name} | {wall:.3f} | {cpu:.3f} | {first[0]:.3f} | {tmpfs / wall:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="of the whole checkpoint")
    parser.add_argument("--tensors", type=int, default=128)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--disk", default="/var/tmp", help="a folder on a disk")
    parser.add_argument("--trusted-network", action="store_true", help="TCP in the clear")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        disk, tmpfs = (
            stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
            for folder in (options.disk, "/dev/shm")
        )
        os.environ.update(TENSORD_KEY=os.urandom(32).hex(), GLOO_SOCKET_IFNAME="lo")
        settings = {"daemon.transport": "tcp", "tcp.encrypt": not options.trusted_network}
        daemons = [
            stack.enter_context(tensord.private_daemon(settings=settings))
            for _ in range(options.ranks)
        ]
        arguments = options, [(each.socket, each.pid) for each in daemons], disk, tmpfs
        torch.multiprocessing.spawn(run_rank, arguments, options.ranks)


if __name__ == "__main__":
    main()
