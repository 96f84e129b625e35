"""Weight sync: over shaped links between two network namespaces, and resharding."""

import json
import sys
from pathlib import Path

from harness.checks import eventually
from measuring import Job, Run, Target
from programs import PATIENCE, Ranks, Tensord, is_listening, ports
from tcp_jobs import PLAIN

WEIGHTS_SIZE = 541_106_176


def trained_weights(host):
    path = Path(host.build) / "bench-weights.pt"
    if not path.exists():
        script = Path(__file__).with_name("training.py")
        host.run([sys.executable, script, f"{path}.new"], timeout=PATIENCE)
        host.run(["mv", f"{path}.new", path])
    return str(path)


def iperf3(hosts):
    def run(count):
        port = next(ports)
        server = hosts[1].spawn(["iperf3", "--server", "--one-off", "--port", port])
        eventually(lambda: is_listening(hosts[1], port))
        argv = ["iperf3", "--client", hosts[1].address, "--port", port, "--zerocopy", "--json"]
        output = hosts[0].run([*argv, "--bytes", count * WEIGHTS_SIZE], timeout=PATIENCE)
        server.wait()
        rate = json.loads(output.stdout)["end"]["sum_received"]["bits_per_second"]
        return Run(8 * WEIGHTS_SIZE / rate)

    return run


def shape(host, gigabits):
    host.run(f"tc qdisc replace dev eth0 root tbf rate {gigabits}gbit burst 1mb latency 20ms")


def jobs(hosts, stack):
    """The first host is the source's. The daemons have their default settings."""
    daemons = stack.enter_context(Tensord(hosts, {"daemon.transport": "tcp"}))
    ranks, path = Ranks("weights_rank.py", daemons, stack), trained_weights(hosts[0])

    def sync(way):
        return ranks.job("sync", path=path, way=way)

    shape(hosts[0], 10)
    ways = {
        "tensord delta": sync("delta"),
        "tensord whole": sync("whole"),
        "tensord delta, all new": sync("rewritten"),
        "tensord whole, lent": sync("lent"),
        "Gloo, 2 groups": sync("gloo"),
        "iperf3": iperf3(hosts),
    }
    targets = [
        Target("tensord delta", ("Gloo, 2 groups",), 1.5),
        Target("tensord whole", ("Gloo, 2 groups",), None),
        Target("tensord delta, all new", ("tensord whole",), 0.9),
        Target("tensord whole, lent", ("iperf3",), 0.9),
    ]
    yield Job("weight sync at 10 Gb/s", WEIGHTS_SIZE, ways, targets, fixed_count=1)
    shape(hosts[0], 1)
    ways = {name: ways[name] for name in ("tensord delta", "Gloo, 2 groups")}
    targets = [Target("tensord delta", ("Gloo, 2 groups",), 12)]
    yield Job("weight sync at 1 Gb/s", WEIGHTS_SIZE, ways, targets, fixed_count=1)


def resharding_job(host, python, stack):
    daemons = stack.enter_context(Tensord((host, host), PLAIN))
    ranks = Ranks("resharding_rank.py", daemons, stack, python=python, each=2)
    ways = {
        "tensord": ranks.job("reshard", way="tensord"),
        "full_tensor, broadcast": ranks.job("reshard", way="gloo"),
    }
    targets = [Target("tensord", ("full_tensor, broadcast",), 3)]
    return Job("FSDP2 to tensor parallel", WEIGHTS_SIZE, ways, targets, fixed_count=2)
