"""Items a second through `push` and `pull`, beside Ray's queue.

Producers and consumers are Ray actors in every case, with the same bound on unread items. Each
item is a dict with an array and a number, and consumers check both. The engines take turns, and the
result is the median of the rounds.
"""

import argparse
import contextlib
import logging
import statistics
import time

import numpy as np
import ray
import tensord
from ray.util.queue import Queue

KIB, MIB = 1 << 10, 1 << 20
SIZES = 4 * KIB, 16 * MIB
WARM_UP = 40  # items, which also show how many a round needs
MAX_UNREAD = 8  # for each producer


@ray.remote(num_cpus=0)
class End:
    def use_ray(self, queue):
        self.put, self.get = queue.put, queue.get

    def use_tensord(self, socket, hosts):
        td = tensord.connect(socket, framework="numpy")
        self.put = lambda item: td.push("items", item, max_unread=MAX_UNREAD)
        self.get = lambda: td.pull(hosts, "items")

    def produce(self, size, count):
        data = np.zeros(size // 8, np.int64)
        for number in range(count):
            data[0] = data[-1] = number
            self.put({"number": number, "data": data})

    def consume(self, count):
        total = 0
        for _ in range(count):
            item = self.get()
            assert item["data"][0] == item["data"][-1] == item["number"]
            total += item["number"]
        return total


def rate(producers, consumers, size, count):
    each = count // (len(producers) * len(consumers)) * len(consumers)
    total = each * len(producers)
    start = time.perf_counter()
    sums = [end.consume.remote(total // len(consumers)) for end in consumers]
    ray.get([end.produce.remote(size, each) for end in producers])
    assert sum(ray.get(sums)) == len(producers) * sum(range(each))
    return total / (time.perf_counter() - start)


def main(stack):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--producers", type=int, default=2)
    parser.add_argument("--consumers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of one engine's turn, roughly")
    options = parser.parse_args()

    ray.init(include_dashboard=False, object_store_memory=2 << 30, logging_level=logging.ERROR)
    stack.callback(ray.shutdown)
    queue = Queue(MAX_UNREAD * options.producers, {"num_cpus": 0})
    producers = [End.remote() for _ in range(options.producers)]
    consumers = [End.remote() for _ in range(options.consumers)]

    def daemons(count, encrypt):
        settings = {"daemon.transport": "tcp", "tcp.encrypt": encrypt}
        return [
            stack.enter_context(tensord.private_daemon(settings=settings)) for _ in range(count)
        ]

    engines = {
        "Ray's queue, one host": None,
        "tensord, one host": daemons(1, "yes"),
        "tensord, two daemons, TCP": daemons(2, "no"),
        "tensord, two daemons, TLS": daemons(2, "yes"),
    }

    def use(hosts):
        if hosts is None:
            return [end.use_ray.remote(queue) for end in producers + consumers]
        return [
            end.use_tensord.remote(hosts[0 if end in producers else -1].socket, [hosts[0].address])
            for end in producers + consumers
        ]

    print(f"{options.producers} producers, {options.consumers} consumers, Ray {ray.__version__}")
    for size in SIZES:
        rates = {name: [] for name in engines}
        for _ in range(options.rounds):
            for name, hosts in engines.items():
                ray.get(use(hosts))
                count = WARM_UP + int(options.seconds * rate(producers, consumers, size, WARM_UP))
                rates[name].append(rate(producers, consumers, size, count))
        baseline = statistics.median(next(iter(rates.values())))
        for name, found in rates.items():
            median = statistics.median(found)
            print(
                f"{size // KIB:6} KiB  {name:26} {median:8.0f} items/s  "
                f"({min(found):.0f} to {max(found):.0f})  {median / baseline:5.1f} x Ray",
                flush=True,
            )


if __name__ == "__main__":
    with contextlib.ExitStack() as resources:
        main(resources)
