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


def test_a_key_that_others_can_write_fails_doctor_reload_and_start(guests):
    guest = guests[0]
    guest.run(f"chmod 666 {KEY}")
    assert "(mode 0666)" in as_nobody(guest, "doctor", check=False).stdout
    for action in "reload", "restart":
        assert guest.run(f"systemctl {action} tensord", check=False).returncode != 0
    guest.run(f"chmod 600 {KEY}; systemctl reset-failed tensord; systemctl restart tensord")
    as_nobody(guest, "doctor")


def test_a_mistyped_key_fails_the_reload_and_the_old_one_stays(guests):
    guest = guests[0]
    pid, good = shown(guest, "MainPID"), guest.read(KEY)
    guest.write(KEY, good[1:], 0o600)
    assert guest.run("systemctl reload tensord", check=False).returncode != 0
    await_entry(guest, "64 hexadecimal digits")
    guests[1].run("systemctl restart tensord")
    transfer(guests)
    assert shown(guest, "MainPID") == pid
    guest.write(KEY, good, 0o600)
    guest.run("systemctl reload tensord")


def test_a_bad_setting_fails_the_start_once(guests):
    guest = guests[0]
    good = guest.read(SETTINGS)
    guest.write(SETTINGS, good + b"pier = 1s\n")
    assert guest.run("systemctl restart tensord", check=False).returncode != 0
    # A unit that is to be tried again is "activating" meanwhile.
    assert (shown(guest, "ActiveState"), shown(guest, "ExecMainStatus")) == ("failed", "2")
    guest.write(SETTINGS, good)
    guest.run("systemctl reset-failed tensord; systemctl start tensord")


def test_doctor_notices_a_key_that_was_not_reloaded(guests):
    guest = guests[0]
    guest.write(KEY, guest.read(KEY) + os.urandom(32).hex().encode() + b"\n", 0o600)
    assert "has changed" in as_nobody(guest, "doctor", check=False).stdout
    guest.run("systemctl reload tensord")
    await_entry(guest, "accepting 2")
    as_nobody(guest, "doctor")


def test_a_socket_setting_that_the_unit_overrides_says_so(guests):
    guest = guests[0]
    guest.run(f"mkdir -p {SETTINGS}.d")
    guest.write(f"{SETTINGS}.d/group.ini", "[daemon]\nsocket_group = users\n")
    guest.run("systemctl reload tensord")
    await_entry(guest, "set SocketGroup=users")
    guest.run(f"rm {SETTINGS}.d/group.ini; systemctl reload tensord")


def test_a_new_package_upgrades_the_daemon_and_keeps_its_table(guests, debs):
    first, second = guests
    data = os.urandom(SIZE)
    first.write("/tmp/in", data)
    as_nobody(first, f"put kept in --keep --dtype uint8 --shape {SIZE}")
    as_nobody(second, "get other kept -o out.npy")
    pid = shown(first, "MainPID")
    first.run(["dpkg", "--force-depends", "--force-confold", "--install", debs[-1]], timeout=600)

    assert (shown(first, "MainPID"), shown(first, "ActiveState")) == (pid, "active")
    assert first.run(f"readlink /proc/{pid}/exe").stdout == "/usr/bin/tensord\n"
    assert json.loads(as_nobody(first, "status --json").stdout)["counters"]["upgrades"] == 1
    as_nobody(second, "get other kept -o again.npy")
    assert second.read("/tmp/again.npy")[-SIZE:] == data
    status = json.loads(as_nobody(second, "status --json").stdout)
    assert [peer["transport"] for peer in status["peers"]] == ["rdma"]
    first.run("systemctl reload tensord")


def test_a_restart_keeps_the_socket_and_a_stop_closes_it(guests):
    guest = guests[0]
    identity = "stat -c '%i %z' /run/tensord/tensord.sock"
    before = guest.run(identity).stdout
    guest.run("systemctl restart tensord")
    assert guest.run(identity).stdout == before
    guest.run("systemctl stop tensord")
    assert "systemctl start tensord" in as_nobody(guest, "ls", check=False).stderr
    assert (shown(guest, "ActiveState"), shown(guest, "Result")) == ("inactive", "success")
    guest.run("systemctl start tensord.socket")
    transfer(guests)
    assert shown(guest, "ActiveState") == "active"


def test_a_stop_may_take_longer_than_the_units_timeout(guests):
    guest = guests[0]
    guest.run(f"mkdir -p /run/systemd/system/tensord.service.d {SETTINGS}.d")
    guest.write("/run/systemd/system/tensord.service.d/stop.conf", "[Service]\nTimeoutStopSec=4\n")
    guest.write(f"{SETTINGS}.d/drain.ini", "[timeouts]\ndrain = 8s\n")
    guest.run("systemctl daemon-reload; systemctl restart tensord")
    guest.run(f"head -c {SIZE} /dev/zero | tensorctl put slow - --dtype uint8")
    # The pipe's reader stalls, so the receive stays unconfirmed.
    reader = guest.spawn(["sh", "-c", "tensorctl get local slow -o - | { head -c 1; sleep 600; }"])
    reader.wait_for(lambda: reader.stdout, "the first byte")
    guest.run("systemctl stop tensord")
    reader.kill_group()
    assert shown(guest, "Result") == "success"
    await_entry(guest, 'left unread: "slow"')
