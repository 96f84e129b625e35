"""Contenders that are programs: tensorctl bench, PyTorch's ranks, UCX, perftest and bare loops."""

import contextlib
import itertools
import json
import math
import sys
from pathlib import Path

from harness.checks import eventually
from harness.daemon import Daemon
from measuring import Run

PATIENCE = 900
MIB = 1 << 20
ports = itertools.count(20000)


class Tensord(contextlib.ExitStack):
    """Two daemons, with `tensorctl bench --serve` behind the first."""

    def __init__(self, hosts, settings, env=None):
        super().__init__()
        self.daemons = [
            Daemon(host, {"daemon.name": name, **settings}, env=env)
            for name, host in zip(("source", "reader"), hosts, strict=True)
        ]
        self.source, self.reader = self.daemons
        for daemon in self.daemons:
            self.callback(daemon.close)
            daemon.start()
        self.user = hosts[0].run(["id", "-un"]).stdout.strip()
        self.start(self.source, "--serve")

    def link(self):
        self.reader.ctl("ping", self.source.address, "--timeout", 60)

    def start(self, daemon, *arguments):
        program = daemon.host.program("tensorctl")
        process = daemon.host.spawn([program, "--socket", daemon.socket, "bench", *arguments])
        self.callback(process.kill)
        return process

    def bench(self, *arguments, peer=None):
        def run(count):
            where = peer or self.source.address
            answer = self.reader.ctl_json(
                "bench", where, "--count", count, *arguments, timeout=PATIENCE
            )
            (result,) = answer["results"]
            if "median_us" in result:
                return Run(result["median_us"] / 1e6, result["p99_us"] / 1e6)
            return Run(result["seconds"] / result["count"])

        return run

    def stream(self, size, depth, *arguments, peer=None):
        shape = ("--test", "bandwidth", "--size", size, "--depth", depth)
        return self.bench(*shape, *arguments, peer=peer)

    def round_trips(self):
        return self.bench("--test", "latency", "--size", 8)

    def round_trips_beside(self, size):
        """With tensors of `size` moving over the same link all the while."""

        def received():
            counters = self.reader.counters()
            return counters["tcp_received_bytes"] + counters["rdma_received_bytes"]

        def run(count):
            space, before = ("--namespace", f"{self.user}/bulk"), received()
            server = self.start(self.source, "--serve", *space)
            shape = ("--test", "bandwidth", "--size", size, "--depth", 2, "--duration", PATIENCE)
            bulk = self.start(self.reader, self.source.address, *shape, *space)
            eventually(lambda: received() - before > 3 * size, PATIENCE)
            result = self.round_trips()(count)
            assert bulk.returncode is None, bulk.stderr
            for process in (bulk, server):
                process.kill()
                process.wait()
            self.source.ctl("clear", "tensorctl-bench/", *space)
            return result

        return run


def answer_of(process):
    while not (line := process.readline(PATIENCE)).startswith("{"):
        pass  # Gloo prints too
    return json.loads(line)


class Ranks:
    """PyTorch processes that stay, since starting one takes longer than any run. See rank.py."""

    def __init__(self, script, tensord, stack, python=sys.executable, each=1):
        argv, folder = [python, Path(__file__).with_name(script)], tensord.reader.host.scratch()
        pairs = [(tensord.reader, tensord.source)] * each + [
            (tensord.source, tensord.reader)
        ] * each
        self.ranks = []
        for rank, (own, other) in enumerate(pairs):
            interface = "lo" if own.host is other.host else "eth0"
            env = {"GLOO_SOCKET_IFNAME": interface, "TP_SOCKET_IFNAME": interface}
            env["PYTHONPATH"] = f"{own.host.build}/python"
            arguments = [rank, len(pairs), folder, own.socket, other.address]
            self.ranks.append(own.host.spawn([*argv, *arguments], env=env))
            stack.callback(self.ranks[-1].kill)

    def job(self, job, **arguments):
        def run(count):
            request = json.dumps({"job": job, "count": count, **arguments}).encode() + b"\n"
            for process in self.ranks:
                process.write(request)
            answers = [answer_of(process) for process in self.ranks]
            return Run(**answers[0])

        return run


def is_listening(host, port):
    rows = (host.read("/proc/net/tcp") + host.read("/proc/net/tcp6")).decode().splitlines()
    return any(f":{port:04X} " in row and row.split()[3] == "0A" for row in rows)


def client_and_server(hosts, argv, env=None):
    """Runs `argv -p PORT` on the second host, then with that one's address on the first."""
    port = next(ports)
    server = hosts[1].spawn([*argv, "-p", port], env=env)
    try:
        eventually(lambda: server.returncode is not None or is_listening(hosts[1], port), PATIENCE)
        output = hosts[0].run([*argv, "-p", port, hosts[1].address], env=env, timeout=PATIENCE)
        assert server.wait() == 0, server.stderr
    finally:
        server.kill()
    rows = [line.replace(",", " ").split() for line in output.stdout.splitlines()]
    return [float(word) for word in [row for row in rows if row and row[0].isdigit()][-1]]


def ucx(hosts, env, size, depth=None):
    """A stream with `depth` sends outstanding, or without one, round trips."""

    def run(count):
        test = ["-t", "tag_bw", "-O", depth, "-w", 2] if depth else ["-t", "tag_lat", "-w", 100]
        argv = ["ucx_perftest", "-f", "-v", "-s", size, "-n", count, *test]
        _, median, _, overall, *_ = client_and_server(hosts, argv, env)
        return Run(overall / 1e6 if depth else 2 * median / 1e6)

    return run


def perftest(hosts, rail, size, depth=None):
    def calibrated(argv):
        """Where perftest fails to measure the CPU's frequency, it prints zero or infinity."""
        for _ in range(5):
            row = client_and_server(hosts, argv)
            if 0 < row[3] < math.inf:
                return row
        raise AssertionError(f"{argv[0]} gives no figure: {row}")

    def run(count):
        argv = ["-d", rail["device"], "-i", rail["port"], "-F", "-s", size, "-n", max(count, 5)]
        if rail["gid_index"] is not None:
            argv += ["-x", rail["gid_index"]]
        if depth:
            row = calibrated(["ib_write_bw", *argv, "-t", depth, "-Q", 1, "-N"])
            return Run(size / (row[3] * MIB))
        row = calibrated(["ib_write_lat", *argv])
        return Run(2 * row[4] / 1e6, 2 * row[7] / 1e6)

    return run


def floor(host, kind, size):
    """One of the bare loops in floors.c."""

    def run(count):
        output = host.run([host.program("tests/bench/floors"), kind, size, count], timeout=PATIENCE)
        return Run(json.loads(output.stdout) / count)

    return run
