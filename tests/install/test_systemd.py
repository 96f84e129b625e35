"""The package under real systemd in the lab's guests, set up as docs/install.md says."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from lab.guests import Lab

KEY = "/etc/tensord/cluster.key"
SETTINGS = "/etc/tensord/tensord.ini"
SIZE = 4 << 20


def set_up(guest, node, deb, key):
    # The guests borrow /usr, so they have the dependencies but no record of them. A borrowed
    # policy-rc.d would forbid starting services.
    guest.run("mkdir -p /var/lib/dpkg; rm -f /usr/sbin/policy-rc.d")
    guest.run(["dpkg", "--force-depends", "--install", deb], timeout=600)
    guest.run("systemctl is-active tensord.service; systemctl is-enabled tensord.socket")
    guest.write(KEY, key, 0o600)
    guest.write(
        SETTINGS,
        f"[daemon]\nlisten = 192.0.2.{node}:7470\ntransport = rdma\nmetrics = 127.0.0.1:9470\n"
        f"[peers]\nother = 192.0.2.{3 - node}\n[timeouts]\npeer = 60s\n",
    )
    guest.run("systemctl restart tensord")


@pytest.fixture(scope="module")
def guests(debs):
    key = os.urandom(32).hex() + "\n"
    with Lab(systemd=True, borrowed=[debs[-1].parent]) as lab, ThreadPoolExecutor() as pool:
        try:
            list(pool.map(set_up, lab.guests, (1, 2), [debs[-1]] * 2, [key] * 2))
            yield lab.guests
        finally:
            print(lab.guests[0].run("journalctl -u tensord -n 60", check=False).stdout)


def as_nobody(guest, command, **options):
    return guest.run(f"tensorctl {command}", user=65534, cwd="/tmp", **options)


def shown(guest, name):
    return guest.run(f"systemctl show tensord --value -p {name}").stdout.strip()


def await_entry(guest, text):
    deadline = time.monotonic() + 120
    while True:
        for line in guest.run("journalctl -u tensord -o json").stdout.splitlines():
            if text in str((entry := json.loads(line))["MESSAGE"]):
                return entry
        assert time.monotonic() < deadline, text


def transfer(guests):
    first, second = guests
    data = os.urandom(SIZE)
    first.write("/tmp/in", data)
    as_nobody(first, f"put x in --dtype uint8 --shape {SIZE}")
    as_nobody(second, "get other x -o out.npy")
    assert second.read("/tmp/out.npy")[-SIZE:] == data


def test_a_tensor_crosses_by_rdma_inside_the_sandbox(guests):
    transfer(guests)
    status = json.loads(as_nobody(guests[1], "status --json").stdout)
    assert [peer["transport"] for peer in status["peers"]] == ["rdma"]
    assert status["counters"]["rdma_received_bytes"] == SIZE
    assert guests[1].run(f"ps -o uid= {shown(guests[1], 'MainPID')}").stdout.strip() != "0"
    assert shown(guests[1], "StatusText").startswith("clients: ")
    as_nobody(guests[1], "doctor other")
    scrape = r"exec 3<>/dev/tcp/127.0.0.1/9470; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
    assert 'tensord_port_active{device="rxe0",port="1"} 1' in guests[1].run(scrape).stdout
    guests[1].run("systemd-analyze security --threshold=16 tensord.service")


def test_a_failure_has_journal_fields(guests):
    as_nobody(guests[0], "fail broken --code INTERNAL --message 'it broke'")
    assert as_nobody(guests[1], "get other broken -o no.npy", check=False).returncode == 1
    entry = await_entry(guests[1], "it broke")
    assert (entry["TENSORD_STATUS"], entry["TENSORD_NAME"]) == ("INTERNAL", "broken")


def test_a_bad_file_fails_the_reload_and_not_the_service(guests):
    guest = guests[0]
    pid, good = shown(guest, "MainPID"), guest.read(SETTINGS)
    guest.write(SETTINGS, good + b"pier = 1s\n")
    assert guest.run("systemctl reload tensord", check=False).returncode != 0
    guest.write(SETTINGS, good)
    assert (shown(guest, "MainPID"), shown(guest, "ActiveState")) == (pid, "active")
    await_entry(guest, "did you mean peer")


def test_a_reload_takes_a_new_key_that_a_restart_of_the_other_host_proves(guests):
    key = os.urandom(32).hex() + "\n"
    for guest in guests:
        guest.write(KEY, key, 0o600)
    guests[0].run("systemctl reload tensord")
    await_entry(guests[0], "reloaded the settings")
    guests[1].run("systemctl restart tensord")
    transfer(guests)


def test_the_socket_starts_a_stopped_service(guests):
    guests[0].run("systemctl stop tensord.service")
    assert (shown(guests[0], "ActiveState"), shown(guests[0], "Result")) == ("inactive", "success")
    transfer(guests)
    assert shown(guests[0], "ActiveState") == "active"
