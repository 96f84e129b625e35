"""Hosts, daemons and clients for the integration tests. docs/testing.md shows their use."""

from harness.checks import KIB, MIB, Failure, eventually, fails, pattern
from harness.client import Client
from harness.cluster import Cluster
from harness.daemon import Daemon
from harness.host import Host

__all__ = [
    "KIB",
    "MIB",
    "Client",
    "Cluster",
    "Daemon",
    "Failure",
    "Host",
    "eventually",
    "fails",
    "pattern",
]
