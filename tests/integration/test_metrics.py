"""The Prometheus endpoint."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import MIB, eventually, fails
from operating import KEY, OTHER_KEY, reload

WITH_METRICS = {"daemon.metrics": "127.0.0.1:0"}


def port_of(daemon):
    return int(daemon.wait_for_log(r"metrics 127.0.0.1:(\d+)\n")[1])


def request(daemon, method="GET", path="/metrics", **options):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port_of(daemon), 60)) as server:
        server.request(method, path, **options)
        response = server.getresponse()
        return response.status, response.read().decode()


def scrape(daemon):
    lines = (line for line in request(daemon)[1].splitlines() if not line.startswith("#"))
    samples = [line.removeprefix("tensord_").rpartition(" ") for line in lines]
    assert len({series for series, _, _ in samples}) == len(samples)
    return {series: float(value) for series, _, value in samples}


def test_off_by_default(daemon):
    assert "metrics" not in daemon.wait_for_log("ready.*\n")[0]


def test_figures_follow_transfers_and_promtool_accepts_them(local):
    a = local.daemon({"daemon.name": 'a"b\\c'})
    b = local.daemon(WITH_METRICS)
    producer, reader = a.client(), b.client()
    for step in range(3):
        producer.publish("secret-name", MIB, seed=1, step=step)
        reader.receive(a, "secret-name", seed=1, step=step)
    producer.fail("secret-name", "INTERNAL", step=3)
    with fails("INTERNAL"):
        reader.receive(a, "secret-name", step=3)

    link = f'{{peer="a\\"b\\\\c",address="{a.address}"}}'
    expected = {
        'transfers_total{status="OK"}': 3,
        'transfers_total{status="INTERNAL"}': 1,
        "tcp_received_bytes_total": 3 * MIB,
        "cache_misses_total": 1,
        "receive_duration_seconds_count": 3,
        'receive_duration_seconds_bucket{le="+Inf"}': 3,
        f"link_up{link}": 1,
        f"link_rdma{link}": 0,
        f"link_down{link}": 0,
        f"peer_received_bytes_total{link}": 3 * MIB,
        f"peer_sent_bytes_total{link}": 0,
    }

    def matches():
        samples = scrape(b)
        assert {series: samples.get(series) for series in expected} == expected, samples
        return True

    eventually(matches)
    page = request(b)[1]
    assert "secret-name" not in page
    promtool = [os.environ.get("PROMTOOL", "promtool"), "check", "metrics"]
    verdict = subprocess.run(promtool, input=page, text=True, capture_output=True)
    assert (verdict.returncode, verdict.stderr) == (0, "")

    a.kill()
    eventually(lambda: not scrape(b).get(f"link_up{link}"))


def test_keys_reloads_and_limits_show(local):
    before = time.time()
    daemon = local.daemon(WITH_METRICS)
    daemon.client().publish("x")

    def shows(expected):
        eventually(lambda: expected.items() <= scrape(daemon).items())

    started = scrape(daemon)["start_time_seconds"]
    assert before - 1 <= started <= time.time()
    old = f'key_info{{key="{daemon.status()["key"]}"}}'
    shows({old: 1, "keys": 1, "last_reload_failed": 0, 'limit_used{key="tensors"}': 1})
    reload(daemon, "[limits]\nmemroy = 1G\n")
    shows({"last_reload_failed": 1})
    logged = reload(daemon, "[limits]\ntensors = 7\n[daemon]\nworkers = 1\n", OTHER_KEY + KEY)
    key = daemon.status()["key"]
    assert f"the cluster keys have changed: dialling with {key}" in logged
    shows({f'key_info{{key="{key}"}}': 1, "keys": 2, 'limit{key="tensors"}': 7})
    shows({"last_reload_failed": 0, "settings_awaiting_restart": 1})
    assert old not in scrape(daemon)


def test_other_requests_are_refused(local):
    daemon = local.daemon(WITH_METRICS)
    assert request(daemon, path="/other")[0] == 404
    assert request(daemon, "DELETE")[0] >= 400
    with pytest.raises((ConnectionError, AssertionError)):
        assert request(daemon, headers={"Padding": "x" * MIB})[0] == 200
    assert request(daemon)[0] == 200


def test_silent_connections_are_bounded_and_block_no_scrape(local):
    daemon = local.daemon(WITH_METRICS)
    address, before = ("127.0.0.1", port_of(daemon)), daemon.descriptors()
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(address)).sendall(b"GET /metr")
        assert request(daemon)[0] == 200
        assert daemon.descriptors() <= before + 40


def test_the_documented_metrics_are_the_daemons(local):
    daemon = local.daemon(WITH_METRICS)
    served = re.findall(r"^# TYPE (\w+)", request(daemon)[1], re.M)
    page = Path(__file__).parents[2] / "docs/metrics.md"
    documented = re.findall(r"^\| `(tensord_\w+)`", page.read_text(), re.M)
    assert sorted(documented) == sorted(served)
