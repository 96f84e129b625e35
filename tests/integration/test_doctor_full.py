"""`tensorctl doctor PEER --full`: every rail, size and direction, and one report."""

import contextlib
import json

import pytest
from cli_helpers import assert_refused
from harness import KIB, MIB

BRIEF = ("--count", "2", "--depth", "1")


@contextlib.contextmanager
def serving(daemon):
    server = daemon.start_ctl("bench", "--serve")
    try:
        yield
    finally:
        server.kill()


def run_full(daemon, peer, *flags):
    """Returns how it ended, and the one file that it wrote."""
    folder = daemon.host.scratch()
    result = daemon.ctl("doctor", peer, "--full", *flags, cwd=folder, check=False)
    (name,) = daemon.host.listdir(folder)
    assert name in result.stdout + result.stderr
    report = json.loads(daemon.host.read(f"{folder}/{name}"))
    assert result.returncode == (0 if report["ok"] else 1)
    return result, report


def failures(report):
    return [(check["check"], check["detail"]) for check in report["checks"] if not check["ok"]]


def runs_on(report, rail):
    return [(r["direction"], r["size"], r["block"]) for r in report["runs"] if r["rail"] == rail]


def test_every_size_goes_both_ways_and_the_file_has_both_hosts(tcp_pair):
    a, b = tcp_pair
    a.client().publish("private-name", 8)
    with serving(a), b.counting() as moved:
        result, report = run_full(b, a.address, "--size", "100,1M", *BRIEF)
    assert failures(report) == []
    sizes = (100, 100), (MIB, MIB), (MIB, 32 * KIB)
    both_ways = [(way, *size) for size in sizes for way in ("in", "out")]
    assert runs_on(report, "all") == [*both_ways, ("round trip", 8, 8)]
    assert min(moved["tcp_sent_bytes"], moved["tcp_received_bytes"]) >= 4 * MIB
    assert (report["here"]["name"], report["there"]["name"]) == (b.name, a.name)
    assert report["there"]["version"] and report["there"]["system"]["kernel"]
    assert report["link"]["transport"] == "tcp"
    assert "private-name" not in json.dumps(report)
    assert "DIRECTION" in result.stdout


def test_json_prints_what_the_named_file_holds(daemon):
    result, report = run_full(daemon, "local", "--size=4K", "-o", "mine.json", "--json", *BRIEF)
    assert json.loads(result.stdout) == report and report["ok"]


def test_without_the_other_end_the_report_says_what_to_start(tcp_pair):
    a, b = tcp_pair
    _, report = run_full(b, a.address, "--timeout", "1")
    assert "bench --serve" in dict(failures(report))["other end"]
    assert report["runs"] == [] and report["here"]["name"] == b.name


def test_a_failed_run_and_the_peers_failed_check_are_reported(local):
    a, b = local.daemon({"limits.memory": "40M"}), local.daemon()
    a.host.run(["chmod", "644", a.key_path])
    with serving(a):
        _, report = run_full(b, a.address, "--size=16M", "--depth=3", "--count=1")
    assert [run["status"] for run in report["runs"]] == ["OK", "RESOURCE_EXHAUSTED"]
    failed = dict(failures(report))
    assert "all, out, 16 MiB" in failed["transfers"] and "limits.memory" in failed["transfers"]
    assert failed["key"].startswith(f"on {a.name}: ")


def test_a_report_is_written_even_without_a_daemon(host):
    path = f"{host.scratch()}/report.json"
    arguments = "--socket", "/nonexistent", "doctor", "local", "--full", "-o", path
    assert host.tensorctl(*arguments, check=False).returncode == 1
    assert "daemon" in dict(failures(json.loads(host.read(path))))


@pytest.mark.parametrize(
    ("line", "phrase"),
    [
        ("--full", "needs a PEER"),
        ("local --size 1M", "--full"),
        ("local --full --size 1M,0", "--size"),
        ("local --full --size " + "1," * 16 + "1", "at most 16"),
        ("local --full -o -", "--json"),
        ("local --full -o /nonexistent/report", "cannot write /nonexistent/report"),
    ],
)
def test_bad_usage_writes_nothing(host, line, phrase):
    folder = host.scratch()
    assert_refused(host.tensorctl("doctor", *line.split(), cwd=folder, check=False), 2, phrase)
    assert host.listdir(folder) == []


def test_each_rail_carries_its_own_runs(lab):
    a, b = lab.pair()
    with serving(a):
        _, report = run_full(b, a.address, "--size", "1M", "--count", "1", "--depth", "1")
    # Whether a rail counts as slow depends on the machine.
    assert [failure for failure in failures(report) if failure[0] != "rate"] == []
    ports = [port for port in report["here"]["ports"] if port["used"]]
    assert ports
    for port in ports:
        rail = f"{port['device']}:{port['port']}"
        assert runs_on(report, rail) == [("in", MIB, MIB), ("out", MIB, MIB)]
        runs = [run for run in report["runs"] if run["rail"] == rail]
        for run in runs:
            assert run["share_of_port_rate"] == pytest.approx(run["gbps"] / port["gbps"])
        (rate,) = (c for c in report["checks"] if c["check"] == "rate" and rail in c["detail"])
        assert rate["ok"] == all(run["share_of_port_rate"] >= 0.5 for run in runs)
    assert {row["host"] for row in report["resends"]} == {a.name, b.name}
    assert all(0 <= row["during"] <= row["total"] for row in report["resends"])
