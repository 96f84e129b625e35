"""How clients find their daemon, and daemons each other: sockets, host names and references."""

import contextlib
import json
import signal
import sys

import pytest
from harness import Cluster, eventually, fails
from harness.host import agent_host
from harness.scenes import transfer

pytestmark = pytest.mark.root

NAMELESS = 1000770123
ON_LOOPBACK = ["--set", "daemon.listen=127.0.0.1:0", "--set", "daemon.transport=tcp"]
SILENT_NAME_SERVER = """
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 53))
while True:
    print(server.recv(512), flush=True)
"""


@pytest.fixture
def island(build):
    """A host with only a loopback network, mounts of its own, and no system daemon."""
    with agent_host("island", build, "127.0.0.1", ("unshare", "--net", "--mount")) as host:
        host.run("ip link set lo up; [ ! -d /run/tensord ] || mount -t tmpfs none /run/tensord")
        yield host
        host.run(["rm", "-rf", f"/tmp/tensord-{NAMELESS}"])


def start(host, *arguments, **env):
    """Starts tensord as a user who has no name, and returns once it is ready."""
    argv = [host.program("tensord", NAMELESS), *ON_LOOPBACK, *arguments]
    process = host.spawn(argv, user=NAMELESS, env={"TENSORD_SOCKET": None, **env})
    process.wait_for(lambda: b"ready" in process.stderr, "the ready line")
    return process


def own_folder(host):
    folder = host.mkdir(f"{host.scratch()}/own", 0o700)
    host.run(["chown", NAMELESS, folder])
    return folder


def test_a_silent_name_server_delays_only_those_who_asked_it(island):
    files = {
        "resolv.conf": "nameserver 127.0.0.1\noptions timeout:30 attempts:5\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "hosts": "127.0.0.1 localhost near.test\n",
    }
    for name, text in files.items():
        island.run(
            ["mount", "--bind", island.write(f"{island.folder}/{name}", text), f"/etc/{name}"]
        )
    server = island.spawn([sys.executable, "-c", SILENT_NAME_SERVER])
    eventually(lambda: ":0035" in island.read("/proc/net/udp").decode())
    with contextlib.closing(Cluster((island, island), "tcp")) as cluster:
        a, b = cluster.pair()
        job = b.client()
        stuck = [job.start_receive(f"far{number}.test", "x") for number in range(40)]
        eventually(lambda: all(b"far%d\\" % number in server.stdout for number in range(40)))

        a.client().publish("x", seed=1)
        b.client().receive(a.address.replace("127.0.0.1", "near.test"), "x", seed=1)
        assert [receive.outcome(0) for receive in stuck] == [None] * 40
        b.close()  # a stop does not wait for the name server either
    server.kill()


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_a_reference_crosses_hosts_whose_names_mean_loopback(network_namespaces, listen):
    named_localhost = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
    with contextlib.closing(Cluster(network_namespaces, "tcp")) as cluster:
        a, b = cluster.pair({"daemon.listen": listen}, wrapper=named_localhost)
        assert a.address.startswith("192.0.2.1:")
        reference = a.client().publish("x", seed=1).reference
        b.client().receive(None, reference=reference, seed=1)


def test_a_reference_to_another_hosts_loopback_says_what_to_set(network_namespaces):
    with contextlib.closing(Cluster(network_namespaces, "tcp")) as cluster:
        a, b = cluster.pair({"daemon.listen": "127.0.0.1:7470"})
        reference = a.client().publish("x").reference
        with fails("NOT_FOUND", "wrong daemon", "daemon.advertise") as failure:
            b.client().receive(None, reference=reference)
        assert "has restarted" not in failure.value.report
        transfer(b, b)


@pytest.mark.parametrize("daemon_has_runtime_folder", [True, False])
def test_a_client_finds_its_users_daemon_whatever_its_environment(
    island, daemon_has_runtime_folder
):
    home, other = own_folder(island), own_folder(island)
    daemon = start(island, HOME=home, XDG_RUNTIME_DIR=home if daemon_has_runtime_folder else None)
    for runtime in home, other, "/missing", "", None:
        env = {"XDG_RUNTIME_DIR": runtime, "TENSORD_SOCKET": None, "HOME": None, "TMPDIR": other}
        status = json.loads(island.tensorctl("status", "--json", user=NAMELESS, env=env).stdout)
        assert f"address {status['address']}" in daemon.stderr.decode()
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0
    assert not [
        name for name in island.listdir(f"/tmp/tensord-{NAMELESS}") if name.endswith("sock")
    ]


@pytest.mark.parametrize(
    ("socket", "advice"),
    [(None, "`tensord &` or `systemctl start tensord`"), ("/tmp/no", "daemon.socket=/tmp/no &")],
)
def test_without_a_daemon_the_error_says_how_to_start_one(island, socket, advice):
    result = island.tensorctl("ls", check=False, user=NAMELESS, env={"TENSORD_SOCKET": socket})
    assert result.returncode == 1
    assert "UNAVAILABLE" in result.stderr and advice in result.stderr


@pytest.mark.parametrize("home", [None, "/missing/home"])
@pytest.mark.parametrize("end", ["its job ends", "SIGTERM"])
def test_a_private_daemon_needs_no_home_and_leaves_nothing(island, home, end):
    parent = own_folder(island)
    daemon = start(island, "--private", f"{parent}/job", HOME=home)
    socket = ["--socket", f"{parent}/job/socket"]
    island.tensorctl(*socket, "put", "x", "-", "--dtype", "uint8", input=b"abc", user=NAMELESS)
    island.tensorctl(*socket, "doctor", "local", user=NAMELESS)
    if end == "SIGTERM":
        daemon.send_signal(signal.SIGTERM)
    else:
        daemon.close_stdin()
    assert daemon.finish().returncode == 0
    assert island.listdir(parent) == []
    assert f"tensord-{NAMELESS}" not in island.listdir("/tmp")


def test_a_private_daemon_that_cannot_start_leaves_nothing(local):
    taken, host = local.daemon().address, local.hosts[0]
    parent = host.scratch()
    argv = [
        host.program("tensord"),
        "--private",
        f"{parent}/job",
        "--set",
        f"daemon.listen={taken}",
    ]
    result = host.run(argv, env={"HOME": host.scratch()}, check=False)
    assert result.returncode == 1 and taken in result.stderr
    assert host.listdir(parent) == []


def test_a_container_needs_only_the_sockets_folder(island):
    with contextlib.closing(Cluster((island, island), "tcp")) as cluster:
        daemon = cluster.daemon({"daemon.socket_mode": "0666"})
        inside = island.scratch()
        island.run(["mount", "--bind", daemon.folder, inside])
        container = ["unshare", "--net", "--ipc", "--uts", "--mount", "--pid", "--fork"]
        container += ["setpriv", f"--reuid={NAMELESS}", f"--regid={NAMELESS}", "--clear-groups"]
        put = ["--socket", f"{inside}/socket", "put", "x", "-", "--dtype", "uint8"]
        for _ in range(2):
            island.run([*container, island.program("tensorctl", NAMELESS), *put], input=b"abc")
            got = daemon.client(user=NAMELESS).receive("local", "x", space=f"uid:{NAMELESS}")
            assert got.read() == b"abc"
            daemon.close_clients()
            daemon.stop()
            daemon.start()
        island.run(["umount", inside])
