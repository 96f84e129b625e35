"""Fixtures and options of the integration tests. docs/testing.md describes them."""

import contextlib
import itertools
import os
import signal
from pathlib import Path

import pytest
from lab.guests import CHECKOUT, Lab

from harness.cluster import Cluster, SharedCluster
from harness.host import Host, agent_host, namespace_hosts, ssh_host
from harness.strict import PROFILES, strict_adapter

RDMA = pytest.param("rdma", marks=pytest.mark.lab)
MARKERS = {
    "lab": "needs RDMA: the lab's guests, or --hosts",
    "guests": "changes its hosts' devices or users, so never runs on --hosts",
    "root": "needs root, which it has in the lab",
    "no_tsan": "needs more memory than ThreadSanitizer shadows, or a signal that it holds back",
    "long": "runs only with --long",
    "strict": "runs only with --strict-adapter",
    "roce": "expects IP addresses, so never runs with the strict adapter's InfiniBand",
    "plain_rxe": "expects what only Soft-RoCE reports, so never runs with --strict-adapter",
}
serials = itertools.count(1)


def pytest_addoption(parser):
    parser.addoption("--build", default=CHECKOUT / "build", help="the folder with the programs")
    parser.addoption(
        "--hosts",
        metavar="SSH[=ADDRESS],SSH[=ADDRESS]",
        help="two RDMA hosts in place of the lab, with the checkout at the same path",
    )
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--lab-memory", type=int, default=2048, metavar="MIB", help="of each guest")
    parser.addoption(
        "--strict-adapter",
        choices=PROFILES,
        help="preload it in the lab's daemons, as this adapter",
    )
    parser.addoption("--seed", type=int, default=1, help="of the chaos test")


def pytest_configure(config):
    os.environ.setdefault("TSAN_OPTIONS", "atexit_sleep_ms=0")  # or each exit takes a second
    if config.option.strict_adapter and config.option.hosts:
        raise pytest.UsageError("--strict-adapter works only in the lab, so not with --hosts")
    for marker, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def cannot_run(item, config):
    marked = item.get_closest_marker
    if marked("lab") and not config.option.hosts:
        return None
    if marked("lab") and (marked("guests") or marked("root")):
        return "that would change real hosts"
    if marked("root") and os.geteuid() != 0:
        return "that need root"
    return None


def belongs_to_another_run(item, config):
    marked = item.get_closest_marker
    if marked("long") and not config.option.long:
        return True
    if marked("roce") and config.option.strict_adapter == "connectx-ib":
        return True
    return marked("plain_rxe" if config.option.strict_adapter else "strict")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = []
    for item in items:
        if "rdma_hosts" in item.fixturenames:
            item.add_marker("lab")
        if "cuttable" in item.fixturenames:
            item.add_marker("root")
        if belongs_to_another_run(item, config):
            left_out.append(item)
        elif reason := cannot_run(item, config):
            left_out.append(item)
            item.warn(UserWarning(f"left out tests {reason}"))
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed:
        for daemon, since in getattr(item, "logs", lambda: [])():
            report.sections.append((f"log of {daemon.name}", daemon.log[since:][-6000:]))


def show_logs_on_failure(request, cluster):
    earlier = getattr(request.node, "logs", list)
    starts = {daemon: len(daemon.log) for daemon in cluster.daemons}
    request.node.logs = lambda: earlier() + [(d, starts.get(d, 0)) for d in cluster.daemons]


@pytest.fixture(scope="session")
def build(pytestconfig):
    return Path(pytestconfig.option.build).resolve()


@pytest.fixture(scope="session")
def host(build):
    """This machine."""
    with agent_host("this machine", build, "127.0.0.1") as host:
        yield host


@pytest.fixture(scope="session")
def rdma_hosts(pytestconfig, build):
    with contextlib.ExitStack() as stack:
        if pytestconfig.option.hosts:
            entries = pytestconfig.option.hosts.split(",")
            yield [stack.enter_context(ssh_host(entry, build)) for entry in entries]
            return
        lab = Lab(memory_mib=pytestconfig.option.lab_memory, borrowed=[build], guest=Host)
        for node, guest in enumerate(stack.enter_context(lab).guests, 1):
            cables = [(f"192.0.2.{node}", "eth0"), (f"198.51.100.{node}", "eth1")]
            guest.prepare(build, cables[0][0], cables)
        yield lab.guests


@pytest.fixture(scope="session")
def network_namespaces(build):
    with namespace_hosts(build) as hosts:
        yield hosts


def hosts_for(request, transport):
    if transport == "rdma":
        return request.getfixturevalue("rdma_hosts")
    return (request.getfixturevalue("host"),) * 2


def adapter_for(request, hosts, transport):
    """Tests that change the guests' devices name them, so there the layer keeps the names."""
    profile = request.config.option.strict_adapter
    if not profile or transport != "rdma":
        return {}
    marked = request.node.get_closest_marker
    return strict_adapter(hosts, profile, one_to_one=marked("guests") and not marked("strict"))


def private_cluster(request, hosts, transport):
    env = adapter_for(request, hosts, transport)
    with contextlib.closing(Cluster(hosts, transport, env)) as cluster:
        show_logs_on_failure(request, cluster)
        yield cluster


@pytest.fixture(params=["tcp", RDMA])
def transport(request):
    return request.param


@pytest.fixture
def cluster(request, transport):
    """Starts the test's own daemons, on each transport in turn."""
    yield from private_cluster(request, hosts_for(request, transport), transport)


@pytest.fixture
def local(request, host):
    """The same, only on this machine, over TCP."""
    yield from private_cluster(request, (host, host), "tcp")


@pytest.fixture
def lab(request, rdma_hosts):
    """The same, only over RDMA."""
    yield from private_cluster(request, rdma_hosts, "rdma")


@pytest.fixture
def cuttable(request, transport):
    """Like `cluster`, on hosts between which Cluster.cut works."""
    hosts = request.getfixturevalue("rdma_hosts" if transport == "rdma" else "network_namespaces")
    yield from private_cluster(request, hosts, transport)


@pytest.fixture(scope="session")
def shared_tcp(host):
    with contextlib.closing(SharedCluster((host, host), "tcp")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def shared_rdma(request, rdma_hosts):
    env = adapter_for(request, rdma_hosts, "rdma")
    with contextlib.closing(SharedCluster(rdma_hosts, "rdma", env)) as cluster:
        yield cluster


def shared_pair(request, transport):
    cluster = request.getfixturevalue(f"shared_{transport}")
    show_logs_on_failure(request, cluster)
    yield tuple(cluster.daemons) or cluster.pair()
    cluster.tidy()


@pytest.fixture
def pair(request, transport):
    """Two daemons with default limits, shared between tests, on each transport in turn."""
    yield from shared_pair(request, transport)


@pytest.fixture
def tcp_pair(request):
    yield from shared_pair(request, "tcp")


@pytest.fixture
def daemon(tcp_pair):
    """One shared daemon on this machine."""
    return tcp_pair[0]


@pytest.fixture(params=["one-host", "tcp", RDMA])
def ends(request):
    """Like `pair`, and first the same daemon twice."""
    one_host = request.param == "one-host"
    for daemons in shared_pair(request, "tcp" if one_host else request.param):
        yield (daemons[0],) * 2 if one_host else daemons


@pytest.fixture
def large(transport):
    """A size that is still on its way when the test acts: more than sockets or a window hold."""
    return (8 << 20) if transport == "rdma" else (48 << 20)


@pytest.fixture
def lanes_per_rail(pytestconfig):
    """The daemon's default in the lab, which is lower on Soft-RoCE than on an adapter."""
    return 2 if pytestconfig.option.strict_adapter else 1


@pytest.fixture
def name():
    """A tensor name that no daemon's metadata cache has seen."""
    return f"tensor{next(serials)}"


@pytest.fixture(autouse=True)
def end_a_hang(request):
    """For the waits that have no limit of their own."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(0 if request.node.get_closest_marker("long") else 400)
    yield
    signal.alarm(0)
