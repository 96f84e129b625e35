"""tensorctl's commands, with a daemon."""

import json

import numpy as np
import pytest
from cli_helpers import assert_refused, get_array, listed, put_array
from harness import eventually

ONE = np.array([1])


def test_a_reference_names_one_publication(tcp_pair, name):
    a, b = tcp_pair
    reference = put_array(a, name, ONE, "--step", "5")
    assert b.ctl_json("stat", reference)["name"] == name
    assert get_array(b, reference, "--peek") == 1
    assert get_array(b, reference) == 1
    eventually(lambda: listed(a) == [])
    put_array(a, name, ONE + 1, "--step", "5")
    assert_refused(b.ctl("get", reference, "-o", "-", check=False), 1, "NOT_FOUND", report=True)


def test_newest_and_keep_last(tcp_pair, name):
    a, b = tcp_pair
    for step in (1, 2, 3):
        put_array(a, name, ONE * step, "--step", step, "--keep", "--keep-last", "2")
    assert get_array(b, a.address, name, "--newest") == 3
    assert listed(a) == [(name, 2), (name, 3)]


def test_stat_renew_and_decline(tcp_pair, name):
    a, b = tcp_pair
    assert_refused(b.ctl("stat", a.address, name, check=False), 1, "NOT_FOUND", report=True)
    put_array(a, name, np.zeros((2, 3), "f2"), "--readers", "2", "--ttl", "10m")
    assert f'"{name}" step 0: float16[2,3], 12 B' in b.ctl("stat", a.address, name).stdout
    b.ctl("renew", a.address, name, "--ttl", "2h")
    b.ctl("decline", a.address, name)

    def one_reader_is_left():
        (row,) = a.ctl_json("ls")["tensors"]
        return row["readers"] == 1 and 3600 < row["ttl_s"] <= 7200

    eventually(one_reader_is_left)


def test_a_dead_tensor_writes_nothing(tcp_pair, tmp_path, name):
    a, b = tcp_pair
    a.ctl("put", name, "--dead")
    result = b.ctl("get", a.address, name, "-o", tmp_path / "x.npy", "--json")
    assert json.loads(result.stdout)["dead"] and "dead" in result.stderr
    assert list(tmp_path.iterdir()) == []
    eventually(lambda: listed(a) == [])


def test_drop_clear_and_namespaces(daemon):
    client = daemon.client()
    for name, step in [("job/a", 1), ("job/a", 2), ("job/a", 3), ("job/b", 1), ("other", 0)]:
        client.publish(name, step=step)
    assert_refused(
        daemon.ctl("put", "other", "--dead", check=False), 1, "ALREADY_EXISTS", report=True
    )
    assert daemon.ctl_json("drop", "job/a", "--step", "2") == {"removed": 1}
    assert_refused(daemon.ctl("drop", "job/a", "--step", "2", check=False), 1, "NOT_FOUND")
    assert listed(daemon, "job/a") == [("job/a", 1), ("job/a", 3)]
    assert daemon.ctl_json("drop", "job/a", "--all-steps") == {"removed": 2}
    daemon.ctl("clear", "job/")
    assert listed(daemon) == [("other", 0)]


def test_a_namespace_is_apart(daemon):
    space = f"--namespace={daemon.client().welcome.user}/team"
    put_array(daemon, "x", ONE, space)
    assert listed(daemon) == []
    assert listed(daemon, space) == [("x", 0)]
    assert get_array(daemon, "local", "x", space) == 1


def test_ls_follows_every_page(daemon, name):
    assert daemon.client().start_publish(name, 1, count=2500).tally(2500)
    assert listed(daemon) == [(name, step) for step in range(2500)]


def test_a_failure_has_both_stacks_and_is_kept(tcp_pair, name):
    a, b = tcp_pair
    a.ctl("fail", name, "--step", "812", "--code", "resource_exhausted", "--message", "no memory")
    assert "failed: RESOURCE_EXHAUSTED: no memory" in a.ctl("ls").stdout
    result = b.ctl("get", a.address, name, "--step", "812", "-o", "-", check=False)
    assert_refused(result, 1, "RESOURCE_EXHAUSTED: no memory", report=True)
    for text in (result.stderr, b.ctl("failures").stdout):
        assert f"tensorctl fail {name}" in text and f"tensorctl get {a.address} {name}" in text
    assert b.ctl_json("failures")["failures"][-1]["step"] == 812


def test_a_damaged_archive_does_not_hide_a_failure(daemon, tmp_path, name):
    (tmp_path / "m.ptl").write_text("no archive")
    flags = ["--code", "13", "--message", "it broke", "--debug-info", tmp_path / "m.ptl"]
    assert "warning" in daemon.ctl("fail", name, *flags, "--handle", "1").stderr
    result = daemon.ctl("get", "local", name, "-o", "-", check=False)
    assert_refused(result, 1, "INTERNAL: it broke", report=True)


def test_waits_shows_a_hang_and_abort_ends_it(tcp_pair, name):
    a, b = tcp_pair
    assert a.ctl("waits").stdout == "nothing is waiting\n"
    a.client().promise(name, step=4)
    reader = b.start_ctl("get", a.address, f"{name}/x", "--step", "4", "-o", "-")
    a.wait_for(parked_requests=1)
    assert [row["pid"] for row in b.ctl_json("waits")["receives"]] == [reader.pid]
    assert f"tensorctl (pid {reader.pid})" in b.ctl("waits").stdout
    assert all(text in a.ctl("waits").stdout for text in ("Requests to", f"{name}/x", "Promises"))
    a.ctl("abort", name, "--step", "4")
    assert_refused(reader.finish(), 1, "ABORTED", report=True)


def test_a_timeout(daemon, name):
    result = daemon.ctl("get", "local", name, "-o", "-", "--timeout", "20ms", check=False)
    assert_refused(result, 1, "DEADLINE_EXCEEDED", report=True)


def test_others_text_cannot_drive_the_terminal(daemon):
    text = "a\x1b[2J\nforged\x7f\x9b\u202e"
    daemon.client(process=text).publish(text, user_data=text.encode())
    daemon.ctl("fail", "f", "--code", "INTERNAL", "--message", text)
    for command in (
        ["get", "local", "f", "-o-"],
        ["ls"],
        ["stat", "local", text],
        ["status"],
        ["failures"],
    ):
        result = daemon.ctl(*command, check=False)
        shown = result.stdout + result.stderr
        assert "a\\x1b[2J" in shown
        as_json = daemon.ctl(*command, "--json", check=False).stdout
        assert "a\\u001b[2j" in as_json.lower() or command[0] == "get"
        for raw in ("\x1b", "\nforged", "\x7f", "\x9b", "\u202e"):
            assert raw not in shown + as_json, shown + as_json
    assert (text, 0) in listed(daemon)


def test_ping_and_status(pair, transport):
    a, b = pair
    assert f"{a.name} answered over {transport}" in b.ctl("ping", a.address).stdout
    assert b.ctl_json("ping", a.address)["round_trip_us"] > 0
    (peer,) = b.ctl_json("status")["peers"]
    assert (peer["state"], peer["transport"]) == ("up", transport)
    (row,) = [line.split() for line in b.ctl("status").stdout.splitlines() if " up  " in line]
    assert row[0] == peer["name"] and row[3].startswith(transport)


def test_watch_shows_rates(daemon, name):
    watcher = daemon.start_ctl("status", "--watch", "--interval", "50ms", "--json")
    try:
        assert "rates" not in json.loads(watcher.readline())
        daemon.client().publish(name)
        eventually(lambda: json.loads(watcher.readline())["rates"]["publishes"] > 0)
    finally:
        watcher.kill()
    shown = daemon.ctl("status", "--watch", "--interval", "1ms", "--count", "2").stdout
    assert shown.count("Limits:") == 2 and shown.count("0 publishes/s") == 1


def test_doctor_on_a_sound_pair(tcp_pair):
    a, b = tcp_pair
    answer = b.ctl_json("doctor", a.address)
    assert answer["ok"] and len(answer["checks"]) > 2


def test_without_a_daemon(host, tmp_path):
    where = {"TENSORD_SOCKET": f"{host.scratch()}/none"}
    assert_refused(host.tensorctl("ls", env=where, check=False), 1, "UNAVAILABLE", "/none")
    result = host.tensorctl("doctor", env=where, check=False)
    assert_refused(result, 1, '"daemon"')
    assert "FAIL  daemon" in result.stdout and "-> start `tensord`" in result.stdout


@pytest.mark.root
def test_doctor_on_a_socket_that_is_not_permitted(local):
    daemon = local.daemon({"daemon.socket_mode": "0660", "daemon.socket_group": "daemon"})
    result = daemon.ctl("doctor", user=4242, check=False)
    assert result.returncode == 1 and "usermod -aG daemon" in result.stdout


def test_a_new_key_serves_a_pair(local, tmp_path):
    host, key = local.hosts[0], tmp_path / "key"
    host.tensorctl("keygen", key)
    made = key.read_text()
    assert_refused(host.tensorctl("keygen", key, check=False), 1, "ALREADY_EXISTS")
    assert key.read_text() == made and key.stat().st_mode & 0o777 == 0o600
    a, b = local.pair({"daemon.key_file": key})
    assert b.ctl_json("ping", a.address)["name"] == a.name


def test_bench_between_hosts(pair, transport):
    a, b = pair
    server = a.start_ctl("bench", "--serve")
    try:
        answer = b.ctl_json("bench", a.address, "--size", "12K", "--depth", "3", "--count", "10")
        with b.counting() as moved:
            b.ctl(
                "bench", a.address, "--size=64K", "--block=4K", "--depth=2", "--count=7", "--copy"
            )
    finally:
        server.kill()
    assert answer["transport"] == transport
    latency, bandwidth = answer["results"]
    assert 0 < latency["min_us"] <= latency["median_us"] <= latency["p99_us"] <= latency["max_us"]
    assert bandwidth["bytes_per_s"] == pytest.approx(10 * 12288 / bandwidth["seconds"])
    assert moved[f"{transport}_received_bytes"] >= 7 * 65536
    assert b"failed" not in server.stderr


@pytest.mark.parametrize(
    "flags, runs",
    [
        ("--duration 10ms --size 1,1001", 4),
        ("--count 2100 --test rate --size 8 --depth 1021 --copy", 1),
        ("--count 3 --test latency,bandwidth --size 8K --block 8 --checksum --verify-all", 2),
        ("--count 3 --size 1M --depth 1 --map", 1),
    ],
)
def test_bench_on_one_host(daemon, flags, runs):
    results = daemon.ctl_json("bench", "local", *flags.split())["results"]
    assert len(results) == runs and all(result["count"] > 0 for result in results)
    eventually(lambda: listed(daemon) == [])


def test_bench_outlives_a_run_that_fails(local):
    a, b = local.daemon({"limits.memory": "40M"}), local.daemon()
    server = a.start_ctl("bench", "--serve")
    try:
        flags = ["--test=bandwidth", "--size=16M", "--depth=2", "--copy"]
        result = b.ctl("bench", a.address, *flags, check=False)
        assert_refused(result, 1, "RESOURCE_EXHAUSTED", "limits.memory", report=True)
        server.wait_for(lambda: b"a run failed: RESOURCE_EXHAUSTED" in server.stderr, "its note")
        a.ctl("clear", "")
        assert "latency" in b.ctl("bench", a.address, "--test=latency", "--count=1").stdout
    finally:
        server.kill()


def test_bench_without_its_other_end(tcp_pair):
    a, b = tcp_pair
    result = b.ctl("bench", a.address, "--timeout", "50ms", check=False)
    assert_refused(result, 1, "DEADLINE_EXCEEDED", "bench --serve", report=True)
