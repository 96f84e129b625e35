"""What an operation costs one daemon under full load, beside its cost under a tenth of that.

Full load is 1,000 clients, 64 peers, a million tensors with names of their own, and 100,000 parked
requests. Fails if a cost more than doubles, or if a tensor takes 1 KiB of bookkeeping.
"""

import argparse
import contextlib
import resource
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from harness.cluster import PATIENT, Cluster
from harness.host import agent_host
from harness.scenes import parked

CLIENTS, PEERS, TENSORS, PARKED = 1000, 64, 1_000_000, 100_000
BATCH, REPEATS, SIZE = 5000, 7, 64


def all_succeed(op, count):
    tally = op.tally(count)
    assert tally == {"OK": count}, tally


def fill_table(client, count, expires_at=None, **options):
    """Publishes small tensors with names of their own. `expires_at` is by time.monotonic."""
    for step in range(0, count, BATCH):
        batch = {"step": step, "count": min(BATCH, count - step), "numbered": True}
        ttl = expires_at and max(expires_at - time.monotonic(), 0.001)
        op = client.start_publish("model/layer", SIZE, ttl=ttl, **batch, **options)
        all_succeed(op, batch["count"])


class Load:
    def __init__(self, cluster, share):
        self.hub = hub = cluster.daemon(PATIENT)
        self.peers = [cluster.daemon(PATIENT) for _ in range(round(PEERS * share))]
        self.client, self.steps = hub.client(), iter(range(0, 1 << 40, BATCH))
        for _ in range(round(CLIENTS * share) - 1):
            self.client.demand("join", socket=hub.socket)

        tensors, before = round(TENSORS * share), hub.memory()
        fill_table(self.client, tensors)
        self.bytes_per_tensor = (hub.memory() - before) / tensors

        self.readers = [peer.client() for peer in self.peers]
        each, before = -(-round(PARKED * share) // len(self.peers)), hub.memory()
        for number, reader in enumerate(self.readers):
            parked(hub, reader, "model/never", step=number * each, count=each, timeout=3600)
        self.parked = each * len(self.peers)
        hub.wait_for(tensors=tensors, parked_requests=self.parked)
        self.bytes_per_request = (hub.memory() - before) / self.parked

    def cost(self, count, work):
        """Microseconds of the hub's CPU for each of `count` operations."""
        before = self.hub.cpu_seconds()
        work()
        return (self.hub.cpu_seconds() - before) / count * 1e6

    def publish(self, name, step):
        all_succeed(self.client.start_publish(name, SIZE, step=step, count=BATCH), BATCH)

    def receive(self, reader, name, step):
        all_succeed(reader.start_receive(self.hub, name, step=step, count=BATCH), BATCH)
        self.hub.wait_for(parked_requests=self.parked)

    def park_and_serve(self, name, step):
        asked = parked(self.hub, self.readers[-1], name, step=step, count=BATCH)
        self.publish(name, step)
        all_succeed(asked, BATCH)
        self.hub.wait_for(parked_requests=self.parked)

    def park_and_cancel(self, name, step):
        asked = parked(self.hub, self.readers[0], name, step=step, count=BATCH)
        asked.tally(BATCH, timeout=0)  # frees them, and so cancels
        self.readers[0].query("list")
        self.hub.wait_for(parked_requests=self.parked)

    def drop(self, name, step):
        for offset in range(500):
            self.client.remove(name, step=step + offset)

    def connect(self):
        for _ in range(200):
            with self.hub.probe():
                pass

    def sample(self):
        name, (first, second, third, fourth) = "model/layer5x", (next(self.steps) for _ in range(4))
        costs = {"publish": self.cost(BATCH, lambda: self.publish(name, first))}
        costs["serve a peer"] = self.cost(BATCH, lambda: self.receive(self.readers[0], name, first))
        self.publish(name, second)
        costs["serve this host"] = self.cost(BATCH, lambda: self.receive(self.client, name, second))
        costs["park, publish, serve"] = self.cost(BATCH, lambda: self.park_and_serve(name, third))
        costs["park, cancel"] = self.cost(BATCH, lambda: self.park_and_cancel(name, fourth))
        self.publish(name, fourth)
        costs["drop"] = self.cost(500, lambda: self.drop(name, fourth))
        costs["clear, per key"] = self.cost(
            BATCH - 500, lambda: self.client.remove(name, prefix=True)
        )
        costs["connect"] = self.cost(200, self.connect)
        return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default="build")
    build = parser.parse_args().build.resolve()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(agent_host("this machine", build, "127.0.0.1"))
        cluster = stack.enter_context(contextlib.closing(Cluster((host, host), "tcp")))
        loads = [Load(cluster, share) for share in (0.1, 1)]
        samples = [[load.sample() for load in loads] for _ in range(REPEATS)]

    print(f"{'daemon CPU, median us':24}{'a tenth':>9}{'full':>9}{'ratio':>7}")
    ratios = []
    for operation in samples[0][0]:
        tenth, full = (statistics.median(s[side][operation] for s in samples) for side in (0, 1))
        ratios.append(full / tenth)
        print(f"{operation:24}{tenth:9.2f}{full:9.2f}{ratios[-1]:7.2f}")
    for title, field in (("tensor", "bytes_per_tensor"), ("parked request", "bytes_per_request")):
        print(
            f"{'bytes a ' + title:24}" + "".join(f"{getattr(load, field):9.0f}" for load in loads)
        )
    return 0 if max(ratios) <= 2 and loads[1].bytes_per_tensor < 1024 else 1


if __name__ == "__main__":
    sys.exit(main())
