"""Times a 1 MiB pull beside 16 bulk senders, over a link shaped to 1 Gb/s. Needs root and tc.

Three network namespaces stand for the senders' hosts, a switch and the reader's host. The queue is
in the switch, where no sender's kernel can see it, as in a real network.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(TESTS), str(TESTS / "integration")]

from harness import MIB, Cluster  # noqa: E402
from harness.host import agent_host  # noqa: E402

LINK_BYTES_PER_SECOND = 1e9 / 8
P99_TARGET, FULLNESS_TARGET = 3, 0.9


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default="build")
    parser.add_argument("--senders", type=int, default=16)
    parser.add_argument("--bulk-mib", type=int, default=32, help="of each sender's tensor")
    parser.add_argument("--pulls", type=int, default=500, help="in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--queue", default="50ms", help="how much the switch holds before it drops")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    return parser.parse_args()


@contextlib.contextmanager
def shaped_network(build, queue):
    """Yields the senders' host, the reader's and the switch."""
    with contextlib.ExitStack() as stack:
        senders, reader, switch = (
            stack.enter_context(agent_host(name, build, address, ("unshare", "--net")))
            for name, address in (("senders", "192.0.2.1"), ("reader", "198.51.100.1"), ("sw", ""))
        )
        for host in senders, reader:
            gateway, port = host.address.removesuffix("1") + "254", f"to-{host.name}"
            switch.run(f"ip link add {port} type veth peer name eth0 netns {host.pid}")
            switch.run(f"ip address add {gateway}/24 dev {port}; ip link set {port} up")
            host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
            host.run(f"ip link set lo up; ip route add default via {gateway}")
        switch.run("echo 1 >/proc/sys/net/ipv4/ip_forward")
        switch.run(f"tc qdisc add dev to-reader root tbf rate 1gbit burst 128k latency {queue}")
        yield senders, reader, switch


def bytes_on_link(switch):
    """Of whole frames, which is what the rate limits."""
    [queue] = json.loads(switch.run("tc -s -j qdisc show dev to-reader").stdout)
    return queue["bytes"], time.monotonic()


def measure(options, reader, switch, urgent, bulk, priority, pulls):
    arguments = [reader.socket, pulls, options.bulk_mib * MIB, priority]
    arguments += [daemon.address for daemon in (urgent, *bulk)]
    process = reader.host.spawn([reader.host.program("tests/bench/priorities"), *arguments])
    times = [float(process.readline())]
    first_bytes, start = bytes_on_link(switch)
    times += [float(process.readline()) for _ in range(pulls - 4)]
    last_bytes, end = bytes_on_link(switch)  # while the bulk still runs
    result = process.finish()
    assert result.returncode == 0, result.stderr
    reader.wait_for(receives=0)
    times = sorted(times + [float(line) for line in result.stdout.split()])
    return {
        "median": statistics.median(times),
        "p99": times[math.ceil(0.99 * len(times)) - 1],
        "fullness": (last_bytes - first_bytes) / (end - start) / LINK_BYTES_PER_SECOND,
    }


def run(options):
    settings = dict(each.split("=", 1) for each in options.set)
    with (
        shaped_network(options.build, options.queue) as (senders, reader_host, switch),
        contextlib.closing(Cluster((senders, reader_host), "tcp")) as cluster,
    ):
        reader = cluster.daemon(settings, on=1)
        urgent, *bulk = (cluster.daemon(settings) for _ in range(1 + options.senders))
        urgent.client().publish("urgent", MIB, keep=True)
        for daemon in bulk:
            daemon.client().publish("bulk", options.bulk_mib * MIB, keep=True)
        loads = {
            "idle": ([], "low", options.pulls),
            "beside low priority": (bulk, "low", options.pulls),
            "beside normal priority": (bulk, "normal", max(options.pulls // 10, 10)),
        }
        runs = {name: [] for name in loads}
        for _ in range(options.rounds):
            for name, load in loads.items():
                runs[name].append(measure(options, reader, switch, urgent, *load))
        return runs


def main():
    runs = run(parse_options())
    for name, rounds in runs.items():
        for each in rounds:
            times = f"median {each['median'] * 1e3:6.1f} ms, p99 {each['p99'] * 1e3:6.1f} ms"
            print(f"{name:24} {times}, link {each['fullness']:.3f} full")
    pairs = list(zip(runs["beside low priority"], runs["idle"], strict=True))
    ratio = statistics.median(loaded["p99"] / idle["p99"] for loaded, idle in pairs)
    to_median = statistics.median(loaded["p99"] / idle["median"] for loaded, idle in pairs)
    fullness = statistics.median(loaded["fullness"] for loaded, _ in pairs)
    is_met = to_median <= P99_TARGET and fullness >= FULLNESS_TARGET
    print(
        f"beside low priority, the p99 is {to_median:.2f} times the idle median (target "
        f"{P99_TARGET}) and {ratio:.2f} times the idle p99, and the link is {fullness:.3f} full "
        f"(target {FULLNESS_TARGET}): {'met' if is_met else 'MISSED'}"
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
