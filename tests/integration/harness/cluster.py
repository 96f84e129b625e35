"""Daemons on two hosts, which may be one machine twice."""

import contextlib

from harness.daemon import Daemon

# A busy machine can silence an emulated guest for longer than the defaults allow.
PATIENT = {"timeouts.peer": "60s", "timeouts.grace": "30s"}


class Cluster:
    def __init__(self, hosts, transport, env=None):
        """`env` is for every daemon."""
        self.hosts, self.transport, self.env = hosts, transport, env or {}
        self.daemons = []

    def daemon(self, settings=None, on=0, start=True, build=None, env=None, **options):
        """A new daemon on hosts[on], stopped and checked after the test. See Daemon for options.

        With `build`, the daemon, its clients and tensorctl are the programs in that folder.
        """
        host = self.hosts[on].with_build(build) if build else self.hosts[on]
        defaults = {
            "daemon.name": f"node{len(self.daemons) + 1}",
            "daemon.transport": self.transport,
        }
        env = {**self.env, **(env or {})}
        self.daemons.append(Daemon(host, {**defaults, **(settings or {})}, env=env, **options))
        return self.daemons[-1].start() if start else self.daemons[-1]

    def pair(self, settings=None, **options):
        return tuple(self.daemon({**PATIENT, **(settings or {})}, on, **options) for on in (0, 1))

    @contextlib.contextmanager
    def cut(self):
        """Loses every packet between two guests or namespaces, and tells neither of them."""
        self.for_each_neighbour("replace {} dev {} lladdr 02:00:00:00:ff:ff")
        try:
            yield
        finally:
            self.for_each_neighbour("del {} dev {}")

    def for_each_neighbour(self, action):
        for host, other in zip(self.hosts, reversed(self.hosts), strict=True):
            lines = [f"neighbour {action.format(*cable)}\n" for cable in other.cables]
            assert lines, "only the tests' own networks may be cut"
            host.run(["ip", "-batch", "-"], input="".join(lines).encode())

    def close(self):
        with contextlib.ExitStack() as stack:
            for daemon in self.daemons:
                stack.callback(daemon.close)


class SharedCluster(Cluster):
    """Its daemons serve test after test, and are emptied in between."""

    def tidy(self):
        try:
            self.empty()
        except BaseException:
            with contextlib.suppress(Exception):
                self.close()
            self.daemons = []  # the next test starts new ones
            raise

    def empty(self):
        for daemon in self.daemons:
            daemon.thaw()
        for daemon in self.daemons:
            daemon.close_clients()
            daemon.assert_healthy()
            with daemon.probe() as client:
                client.remove("", prefix=True)
        for daemon in self.daemons:
            daemon.wait_for(receives=0, parked_requests=0)
