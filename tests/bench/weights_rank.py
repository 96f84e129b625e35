"""A trainer and a worker. The time runs from the publish until the worker has the weights."""

import functools
import itertools
import statistics
import time

import tensord
import torch
import torch.distributed as dist
from rank import IS_READER, PEER, SOCKET, move_by_gloo, serve, verify


class Weights(dict):
    """The tensors are views of one buffer, so that Gloo pays nothing for flattening."""

    def __init__(self, like, empty=torch.empty):
        sizes = [each.numel() for each in like.values()]
        self.flat = empty((sum(sizes),), dtype=torch.bfloat16).zero_()
        for (key, each), part in zip(like.items(), self.flat.split(sizes), strict=True):
            self[key] = part.view(each.shape)

    def load(self, state):
        for key, each in state.items():
            self[key].copy_(each)
        return self


@functools.cache
def versions_in(path):
    """Two neighbouring steps, and a version in which every number differs."""
    first, second = (Weights(state).load(state) for state in torch.load(path))
    other = Weights(first)
    torch.mul(first.flat, -3, out=other.flat)
    return first, second, other


class Sync:
    """It lasts from run to run, as a job's subscription does."""

    def __init__(self, path, way):
        first, second, other = versions_in(path)
        self.way, self.steps = way, itertools.count()
        self.versions = first, other if way == "rewritten" else second
        self.td = tensord.connect(SOCKET)
        self.weights = Weights(first, self.td.empty if way == "lent" else torch.empty)
        self.news = self.td.subscribe([PEER], way, out=dict(self.weights))
        for _ in range(3):
            self.once()
            if way == "gloo":
                break

    def move(self, step):
        if self.way == "gloo":
            move_by_gloo(self.weights.flat)
        elif IS_READER:
            return next(self.news).moved_bytes
        else:
            options = {"lend": self.way == "lent", "delta": self.way in ("delta", "rewritten")}
            self.td.publish(self.way, dict(self.weights), step, keep=True, keep_last=1, **options)
        return self.weights.flat.numel() * 2

    def once(self):
        step = next(self.steps)
        wanted = self.versions[step % 2].flat
        if not IS_READER:
            self.weights.flat.copy_(wanted)
        dist.barrier()
        start = time.perf_counter()
        moved = self.move(step)
        seconds = time.perf_counter() - start
        dist.barrier()
        if IS_READER:
            verify(self.weights.flat, wanted)
        return seconds, moved


sync_of = functools.cache(Sync)


def sync(count, path, way):
    times, moved = zip(*(sync_of(path, way).once() for _ in range(count)), strict=True)
    return {"seconds": statistics.median(times), "moved": statistics.median(moved)}


if __name__ == "__main__":
    serve(globals())
