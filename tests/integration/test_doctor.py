"""`tensorctl doctor`: a check passes only if what it names works."""

import json
import re
import socket
from contextlib import closing

import pytest
from harness import Cluster, eventually
from harness.host import namespace_hosts
from harness.scenes import transfer
from operating import KEY, OTHER_KEY, failed_checks, reload, stuck_on


def test_doctor_passes_a_healthy_pair(pair, transport):
    a, b = pair
    checks = a.ctl_json("doctor", b.address)["checks"]
    assert all(check["ok"] for check in checks), checks
    names = {check["check"] for check in checks}
    assert names >= {"key", "settings", "listen", "reachability", "peer key"}
    assert (names >= {"path", "RDMA write"}) == (transport == "rdma")
    assert (names >= {"speed", "encryption", "window"}) == (transport != "rdma")


@pytest.mark.root
def test_doctor_measures_a_shaped_link_and_says_what_encryption_costs(host):
    with namespace_hosts(host.build) as hosts, closing(Cluster(hosts, "tcp")) as cluster:
        hosts[0].run("tc qdisc add dev eth0 root tbf rate 20mbit burst 8k latency 500ms")
        here, there = cluster.pair()
        checks = here.ctl_json("doctor", there.address)["checks"]
    details = {check["check"]: check["detail"] for check in checks}
    assert 0 < float(re.search(r"at ([\d.]+) Gb/s", details["speed"])[1]) <= 0.02
    assert "s of CPU for each GB" in details["encryption"]
    assert "net.ipv4.tcp_" in details["window"]


def test_doctor_names_each_broken_thing(local, host):
    daemon, other = local.daemon({"timeouts.peer": "300ms"}), local.daemon()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        failed = failed_checks(daemon, f"127.0.0.1:{closed.getsockname()[1]}")
    assert "Connection refused" in failed["reachability"]
    with other.frozen():
        assert "did not answer" in failed_checks(daemon, other.address)["reachability"]

    host.run(["chmod", "644", daemon.key_path])
    assert "chmod 600" in failed_checks(daemon)["key"]
    host.run(["chmod", "600", daemon.key_path])
    host.write(daemon.key_path, OTHER_KEY, 0o600)
    assert "reload" in failed_checks(daemon)["key"]

    # Naming a peer dials nothing.
    reload(daemon, "[peers]\ndistant = 192.0.2.2\n")
    assert list(failed_checks(daemon)) == ["listen"]


def test_doctor_explains_a_link_without_rdma(lab):
    plain = lab.daemon({"daemon.transport": "tcp", "timeouts.peer": "60s"}, on=1)
    for wish in "auto", "rdma":
        daemon = lab.daemon({"daemon.transport": wish, "timeouts.peer": "60s"})
        failed = failed_checks(daemon, plain.address)
        assert list(failed) == ["RDMA write"]
        assert f"{plain.name} has transport = tcp" in failed["RDMA write"]


@pytest.mark.parametrize(
    ("keys", "fault_here", "fault_there"),
    [
        (KEY + OTHER_KEY, None, None),
        (OTHER_KEY + KEY, "a new one would fail", "which this daemon does not accept"),
        (OTHER_KEY, "a new one would fail", "a new one would fail"),
    ],
    ids=["added", "put first too early", "replaced"],
)
def test_a_link_that_is_up_does_not_vouch_for_changed_keys(local, keys, fault_here, fault_there):
    here, there = local.pair()
    here.ctl("ping", there.address)
    there.ctl("ping", here.address)
    reload(here, key=keys)
    for daemon, other, fault in (here, there, fault_here), (there, here, fault_there):
        failed = failed_checks(daemon, other.address)
        assert list(failed) == (["peer key"] if fault else [])
        assert not fault or fault in failed["peer key"]
    transfer(here, there)
    here.wait_for(links_made=1, links_lost=0)


def test_the_key_behind_a_systemd_credential_is_checked(local, host):
    """The daemon reads only the unit's copy. The original lies beside the ini file."""
    copies = host.scratch()
    daemon = local.daemon(
        {"daemon.key_file": None}, env={"CREDENTIALS_DIRECTORY": copies}, start=False
    )
    host.run(["chmod", "666", daemon.key_path])
    host.write(f"{copies}/cluster.key", KEY, 0o400)
    refused = host.run(daemon.argv(), env=daemon.env, check=False)
    assert refused.returncode == 2 and daemon.key_path in refused.stderr

    host.run(["chmod", "600", daemon.key_path])
    host.run(["install", "-m400", daemon.key_path, copies])
    assert failed_checks(daemon.start()) == {}

    def change_is_noticed():  # file times move in ticks, so the first write may look as old
        host.write(daemon.key_path, OTHER_KEY, 0o600)
        return "has changed" in failed_checks(daemon).get("key", "")

    eventually(change_is_noticed)
    host.run(["chmod", "666", daemon.key_path])
    assert "chmod 600" in failed_checks(daemon)["key"]
    assert "reload failed" in reload(daemon)


def test_settings_that_are_not_in_force_fail_their_check(local):
    daemon = local.daemon()
    reload(daemon, "[limits]\nmemroy = 1G\n")
    assert "last reload failed" in failed_checks(daemon)["settings"]
    reload(daemon, "[daemon]\nworkers = 1\n")
    assert "daemon.workers keeps its old value" in failed_checks(daemon)["settings"]
    reload(daemon, "")
    assert failed_checks(daemon) == {}


@pytest.mark.root  # to trace the daemon
def test_a_stuck_survey_of_devices_stalls_nobody_and_fails_its_check(local):
    daemon = local.daemon({"daemon.transport": "auto", "timeouts.peer": "2s"})
    other = local.daemon({"timeouts.peer": "60s"})
    with stuck_on(daemon, "/sys/class/infiniband", "/sys/class/infiniband_verbs"):
        result = daemon.ctl("doctor", "--timeout", "0.2", "--json", check=False)
        [failed] = [check for check in json.loads(result.stdout)["checks"] if not check["ok"]]
        assert "devices did not answer" in failed["detail"]
        transfer(daemon, other)
        assert daemon.status()["peers"][0]["state"] == "up"
