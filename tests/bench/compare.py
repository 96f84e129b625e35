"""Runs tensord and its peers interleaved, and writes a table, JSON and a plot."""

import argparse
import contextlib
import json
import os
import re
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(TESTS), str(TESTS / "integration")]

import costs  # noqa: E402
import rdma_jobs  # noqa: E402
import release_jobs  # noqa: E402
import report  # noqa: E402
import sync_jobs  # noqa: E402
import tcp_jobs  # noqa: E402
from harness.host import Host, agent_host, namespace_hosts, ssh_host  # noqa: E402
from lab.guests import Lab  # noqa: E402
from measuring import measure  # noqa: E402


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=lambda path: Path(path).resolve(), default="build")
    parser.add_argument("--only", default="", help="a regular expression for the titles to run")
    parser.add_argument("--parts", default="tcp,sync,rdma", help="or resharding, release[_lab]")
    parser.add_argument("--congestion", default="reno", help="for every contender")
    parser.add_argument("--python", default=sys.executable, help="with FSDP2, for resharding")
    parser.add_argument("--name", help="of the files that it writes; default: the parts")
    parser.add_argument("--release", type=lambda path: Path(path).resolve(), help="its build")
    parser.add_argument("--rounds", type=int, help="default: 5 on TCP (round trips 15), 9 on RDMA")
    parser.add_argument("--seconds", type=float, help="of each run; default: 0.5 and 1.5")
    parser.add_argument("--hosts", metavar="SSH[=ADDRESS],SSH[=ADDRESS]", help="instead of the lab")
    return parser.parse_args()


class Comparison:
    def __init__(self, options):
        self.options = options
        self.results = {"jobs": [], "costs": {}}

    def run_jobs(self, jobs, hosts, rounds, round_trip_rounds, seconds):
        options = self.options
        for job in jobs:
            if re.search(options.only, report.title(vars(job))):
                turns = options.rounds or (round_trip_rounds if job.is_round_trip else rounds)
                result = measure(job, hosts, turns, options.seconds or seconds)
                self.results["jobs"].append(result)
                print(report.job_table(result), end="\n\n", flush=True)

    def run_cost(self, name, function, *arguments):
        if re.search(self.options.only, name):
            rows = self.results["costs"][name] = function(*arguments)
            print(report.cost_table(name, rows), end="\n\n", flush=True)

    @contextlib.contextmanager
    def local_host(self, build):
        # In a network of their own, all get one congestion control and none can be reached.
        unshare = ("unshare", "--net") + (("--map-root-user",) if os.geteuid() else ())
        with agent_host("here", build, "127.0.0.1", unshare) as host:
            host.run("ip link set lo up")
            self.choose_congestion(host)
            yield host

    def choose_congestion(self, host):
        host.run(f"echo {self.options.congestion} >/proc/sys/net/ipv4/tcp_congestion_control")

    def run_sync(self):
        with namespace_hosts(self.options.build) as hosts, contextlib.ExitStack() as stack:
            for host in hosts:
                self.choose_congestion(host)
            self.run_jobs(sync_jobs.jobs(hosts, stack), hosts[:1], 5, 5, 0)

    def run_resharding(self):
        with self.local_host(self.options.build) as host, contextlib.ExitStack() as stack:
            job = sync_jobs.resharding_job(host, self.options.python, stack)
            self.run_jobs([job], [host], 5, 5, 0)

    def run_release(self):
        with contextlib.ExitStack() as stack:
            builds = self.options.build, self.options.release
            hosts = [stack.enter_context(self.local_host(build)) for build in builds]
            self.run_jobs(release_jobs.jobs(hosts, stack), hosts[:1], 9, 15, 0.3)

    def run_release_lab(self):
        with contextlib.ExitStack() as stack:
            hosts = self.rdma_hosts(stack)
            older = [host.with_build(self.options.release) for host in hosts]
            self.run_jobs(release_jobs.lab_jobs((hosts, older), stack), hosts, 15, 15, 1)

    def run_tcp(self):
        with self.local_host(self.options.build) as host:
            hosts = (host, host)
            with contextlib.ExitStack() as stack:
                self.run_jobs(tcp_jobs.jobs(hosts, stack), hosts, 5, 15, 0.5)
            self.run_cost("protocol code", costs.protocol_alone, host)
            self.run_cost("CPU time over adapters that cost nothing", costs.verbs_alone, host)
            self.run_cost("tcp cost per transfer", costs.per_transfer, hosts, tcp_jobs.PLAIN, 20000)
            self.run_cost("tcp idle daemon", costs.idle, hosts, {"daemon.transport": "tcp"})

    def rdma_hosts(self, stack):
        build = self.options.build
        if self.options.hosts:
            entries = self.options.hosts.split(",")
            return [stack.enter_context(ssh_host(entry, build)) for entry in entries]
        guests = stack.enter_context(Lab(borrowed=[build], guest=Host)).guests
        return [guest.prepare(build, f"192.0.2.{node}") for node, guest in enumerate(guests, 1)]

    def run_rdma(self):
        is_emulated = self.results["rdma_is_emulated"] = not self.options.hosts
        with contextlib.ExitStack() as outer:
            hosts = self.rdma_hosts(outer)
            with contextlib.ExitStack() as stack:
                self.run_jobs(rdma_jobs.jobs(hosts, stack, is_emulated), hosts, 9, 9, 1.5)
            count = 1000 if is_emulated else 20000
            self.run_cost(
                "rdma cost per transfer", costs.per_transfer, hosts, rdma_jobs.RDMA, count
            )
            self.run_cost("rdma idle daemon", costs.idle, hosts, rdma_jobs.RDMA)

    def save(self):
        stem = (
            self.options.build
            / f"bench-{self.options.name or self.options.parts.replace(',', '-')}"
        )
        stem.with_suffix(".json").write_text(json.dumps(self.results, indent=1))
        if self.results["jobs"]:
            report.plot(self.results["jobs"], stem.with_suffix(".png"))
        print(f"wrote {stem}.json and .png")


if __name__ == "__main__":
    comparison = Comparison(parse_options())
    for part in comparison.options.parts.split(","):
        getattr(comparison, f"run_{part}")()
    comparison.save()
