"""Where daemons and clients run. Machine, in tests/lab, has spawn, run, read and write."""

import contextlib
import copy
import functools
import itertools
import os
import shlex
import subprocess
import sys

from lab import agent
from lab.machine import Machine

from harness.checks import assert_no_findings
from harness.client import Client


class Host(Machine):
    """After `prepare`, `address` is what the other host dials and `build` holds the programs."""

    def prepare(self, build, address, cables=()):
        """`cables` are its addresses and interfaces on networks that the tests made."""
        self.build, self.address, self.cables = build, address, cables
        self.folder = self.mkdir(f"/tmp/tensord-test-{os.urandom(4).hex()}")
        self.serials = itertools.count(1)
        self.copies = {}
        self.by_build = {build: self}
        return self

    def with_build(self, build):
        """The same host, running the programs of another folder."""
        if build not in self.by_build:
            other = self.by_build[build] = copy.copy(self)
            vars(other).pop("probe", None)
            other.build, other.folder, other.copies = build, self.scratch(), {}
        return self.by_build[build]

    def scratch(self):
        """A new folder that any user can write, with a path short enough for a socket."""
        return self.mkdir(f"{self.folder}/{next(self.serials)}", 0o1777)

    def program(self, name, user=None):
        """Other users get a copy, since the checkout may be closed to them."""
        if user is None:
            return f"{self.build}/{name}"
        if name not in self.copies:
            self.run(["install", "-m755", self.program(name), self.folder])
            self.copies[name] = f"{self.folder}/{name}"
        return self.copies[name]

    def tensorctl(self, *arguments, check=True, **options):
        """Options are those of `run`."""
        program = self.program("tensorctl", options.get("user"))
        result = self.run([program, *arguments], check=check, **options)
        assert_no_findings("tensorctl", result.stderr)
        return result

    @functools.cached_property
    def probe(self):
        """A driver for short connections, which is quicker in a guest than starting one."""
        return Client(self)


@contextlib.contextmanager
def agent_host(name, build, address, wrapper=()):
    """This machine, or whichever `wrapper` leads to, such as ssh or unshare."""
    over_ssh = "ssh" in wrapper[:1]
    argv = ["python3", "-IS", shlex.quote(agent.__file__)]
    if not over_ssh:
        argv = [sys.executable, "-IS", agent.__file__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In its own session the agent outlives a Ctrl-C, and so cleans up after it.
    with subprocess.Popen([*wrapper, *argv], start_new_session=not over_ssh, **pipes) as process:
        host = Host(name, process.stdout, process.stdin)
        try:
            host.pid = host.await_agent()
            host.prepare(build, address)
            try:
                yield host
            finally:
                host.run(["rm", "-rf", host.folder])
        finally:
            process.stdin.close()
            process.wait()


def ssh_host(entry, build):
    """`entry` is SSH[=ADDRESS]. The host has the checkout and `build` at this machine's paths."""
    login, _, address = entry.partition("=")
    return agent_host(login, build, address or login.rpartition("@")[2], ("ssh", login))


@contextlib.contextmanager
def namespace_hosts(build):
    """Two network namespaces with the lab's first cable and addresses. Needs root."""
    unshare = ("unshare", "--net")
    with (
        agent_host("net1", build, "192.0.2.1", unshare) as first,
        agent_host("net2", build, "192.0.2.2", unshare) as second,
    ):
        first.run(f"ip link add eth0 type veth peer name eth0 netns {second.pid}")
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
            host.run("ip link set lo up")
            host.cables = [(host.address, "eth0")]
        yield first, second
