"""Every kind of failure gives one report, with the call stacks of both sides."""

import functools
import itertools
import json
import re

import pytest
from callstack import CULPRIT_LINE, MODELS, exported, handle_of, written, zipped
from harness import KIB, MIB, fails

SITES = 400
DEEP, HOSTILE = SITES, SITES + 1
DEPTH = 500
FORGERY = "x\n2025-01-01T00:00:00.000Z error: forged\x1b[2J\r\x9b\u2028"
handles = itertools.count(1)


@functools.cache
def archive_of_sites(build):
    """Handle N is line N of job.py."""
    frame = {"class": "Job", "function": "step", "file": "job.py", "text": "  secret = work(x)"}
    stacks = {line: [{**frame, "line": line}] for line in range(SITES)}
    stacks[DEEP] = [{**frame, "instance": "inner", "line": line + 1} for line in range(DEPTH)]
    stacks[HOSTILE] = [dict.fromkeys(["class", "instance", "function", "file", "text"], FORGERY)]
    return zipped(
        written(build, [{"handle": h, "op": "op", "frames": f} for h, f in stacks.items()])
    )


class Party:
    """A client with a call site of its own, so that its failures join no other test's storm."""

    def __init__(self, build, daemon, process):
        self.daemon, self.client, self.line = daemon, daemon.client(process), next(handles)
        path = daemon.host.write(f"{daemon.folder}/sites.ptl", archive_of_sites(build))
        self.site = {"table": self.client.add_archive(path), "handle": self.line}
        self.frame = f'File "job.py", line {self.line}, in step\n'

    def __getattr__(self, operation):
        return functools.partial(getattr(self.client, operation), **self.site)


@pytest.fixture
def parties(build):
    return lambda a, b: (Party(build, a, "prefill"), Party(build, b, "decode"))


def logged(daemon, name):
    """The one report in the log about this tensor."""
    entry = rf'transfer failed: .*\n  "{re.escape(name)}" step .*\n(?:  .*\n)+'
    daemon.wait_for_log(entry)
    [report] = re.findall(entry, daemon.log)
    return report


def assert_both_report(name, producer, reader, *phrases):
    for party in producer, reader:
        report = logged(party.daemon, name)
        for phrase in reader.frame, *phrases:
            assert phrase in report


@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_a_torchscript_handle_is_decoded_in_the_other_daemons_log(pair, name, kind):
    a, b = pair
    path = a.host.write(f"{a.folder}/{kind}.ptl", exported()[kind])
    site = ["--debug-info", path, "--handle", handle_of(exported()[kind], "aten::matmul")]
    a.ctl("fail", name, "--code", "INTERNAL", "--message", f"{kind} broke", *site)
    result = b.ctl("get", a.address, name, "-o", f"{b.folder}/out.npy", check=False)

    assert result.returncode == 1
    for report in logged(b, name), logged(a, name), result.stderr:
        assert f"INTERNAL: {kind} broke" in report
        assert "module top(Model).block(Block).attn(Attention):" in report
        assert f'File "{MODELS}", line {CULPRIT_LINE}, in project' in report
        assert "<unknown>" not in report


def test_a_producers_error_reaches_the_caller_the_log_and_the_list(pair, parties, name, transport):
    a, b = pair
    producer, reader = parties(a, b)
    producer.fail(name, "RESOURCE_EXHAUSTED", "out of memory in attention", step=812)
    with fails("RESOURCE_EXHAUSTED") as error:
        reader.receive(a, name, step=812)

    route = f"{a.name} -> {b.name} over {transport}, waited "
    assert_both_report(name, producer, reader, "in attention", route, producer.frame, "<--- HERE")
    assert logged(b, name) == error.value.report + "\n"
    [kept] = [each for each in b.ctl_json("failures")["failures"] if each["name"] == name]
    assert kept["text"] == error.value.report
    assert (kept["step"], kept["transport"], kept["count"]) == (812, transport, 1)
    assert kept["producer"] == error.value.json["producer"]
    assert kept["producer"]["pid"] == producer.client.process.pid
    assert kept["producer"]["module_path"] == "top(Job)"
    assert kept["reader"]["process"] == "decode"
    assert reader.frame in b.ctl("failures").stdout


def test_a_c_caller_is_located_without_any_work(daemon, name):
    client = daemon.client()
    client.fail(name)
    with fails("INTERNAL") as error:
        client.receive(daemon, name)
    assert re.search(r'operations\.c", line \d+, in do_receive\n', error.value.report)
    assert re.search(r'operations\.c", line \d+, in do_fail', error.value.report)


def take(producer, reader, name):
    producer.publish(name, step=5)
    reader.receive(producer.daemon, name, step=5)


def let_expire(producer, _, name):
    producer.publish(name, step=5, ttl=0.01, keep=True)
    producer.daemon.wait_for(tensors=0)


TIMEOUTS = {
    "it was never published\n": lambda *_: None,
    "published for other steps: 3, 4\n": lambda producer, _, name: [
        producer.publish(name, step=step) for step in (3, 4)
    ],
    "did you mean": lambda producer, _, name: producer.publish(name + "s", step=5),
    "already taken by": take,
    "it expired": let_expire,
    "by prefill (pid": lambda producer, _, name: producer.promise(name, step=5),
}


@pytest.mark.parametrize("diagnosis", TIMEOUTS)
def test_a_timeout_says_what_the_other_side_knows(pair, parties, name, diagnosis):
    a, b = pair
    producer, reader = parties(a, b)
    b.ctl("ping", a.address)
    name = f"{name}/{name}/{name}"  # close to no other test's
    TIMEOUTS[diagnosis](producer, reader, name)
    with fails("DEADLINE_EXCEEDED") as error:
        reader.receive(a, name, step=5, timeout=0.1)

    expected = [diagnosis, reader.frame, *[producer.frame] * ("pid" in diagnosis)]
    a.wait_for_log(re.escape(reader.frame))
    assert diagnosis.strip() in error.value.json["peer_view"]
    for phrase in expected:
        assert phrase in logged(b, name)
        assert phrase in a.log[a.log.rindex("transfer failed") :]


def test_a_cancel(pair, parties, name):
    producer, reader = parties(*pair)
    receive = reader.start_receive(producer.daemon, name)
    producer.daemon.wait_for(parked_requests=1)
    with fails("CANCELLED"):
        receive.cancel().wait()
    assert_both_report(name, producer, reader, "CANCELLED")


@pytest.mark.parametrize(
    "cause, expected", [("dtype", ("int8", [64])), ("shape", ("uint8", [8, 8]))]
)
def test_a_mismatch_shows_where_the_tensor_was_published(pair, parties, name, cause, expected):
    producer, reader = parties(*pair)
    producer.publish(name, 64)
    with fails("INVALID_ARGUMENT|FAILED_PRECONDITION"):
        reader.receive(producer.daemon, name, dtype=expected[0], shape=expected[1])
    where = f"published on {producer.daemon.name} by prefill"
    assert_both_report(name, producer, reader, f"{cause} mismatch", "uint8[64]", where)
    assert producer.frame in logged(reader.daemon, name)


def test_a_wrong_checksum(pair, parties, name):
    producer, reader = parties(*pair)
    buffer = producer.client.alloc(64 * KIB, seed=1)
    producer.publish(name, buffer=buffer, lend=True, checksum=True)
    buffer.fill(2)
    with fails("DATA_LOSS"):
        reader.receive(producer.daemon, name)
    assert_both_report(name, producer, reader, "checksum mismatch", producer.frame)


def test_a_dead_producer(pair, parties, name):
    producer, reader = parties(*pair)
    producer.promise(name)
    receive = reader.start_receive(producer.daemon, name)
    producer.daemon.wait_for(parked_requests=1)
    producer.client.kill()
    with fails("ABORTED"):
        receive.wait()
    assert_both_report(name, producer, reader, "promised on", producer.frame)


def test_a_dead_reader(pair, parties, name):
    producer, reader = parties(*pair)
    reader.start_receive(producer.daemon, name)
    producer.daemon.wait_for(parked_requests=1)
    reader.client.kill()
    assert_both_report(name, producer, reader, "the reader, decode (pid")


def test_a_tensor_that_expired_unread(daemon, build, name):
    producer = Party(build, daemon, "prefill")
    producer.publish(name, 64, ttl=0.01)
    for phrase in "expired unread", "uint8[64]", "waiting for a reader", producer.frame:
        assert phrase in logged(daemon, name)


def test_quotas(local, parties, name):
    a, b = local.pair({"limits.parked_requests": 1, "limits.tensors": 1})
    producer, reader = parties(a, b)
    producer.publish("first")
    with fails("RESOURCE_EXHAUSTED") as error:
        producer.publish("second")
    assert "limits.tensors" in logged(a, "second")
    assert producer.frame in error.value.report + "\n"

    reader.start_receive(a, "parked")
    a.wait_for(parked_requests=1)
    with fails("RESOURCE_EXHAUSTED"):
        reader.receive(a, name)
    assert "limits.parked_requests" in logged(b, name)
    assert reader.frame in logged(b, name)


@pytest.mark.root
def test_both_reports_of_a_denied_read_name_the_key_and_the_user(local):
    a, b = local.pair({"daemon.socket_mode": "0666"})
    with fails("PERMISSION_DENIED"):
        b.client(user=2).receive(a, "w", step=5, space="daemon")
    for daemon in a, b:
        assert "namespace daemon, user bin" in logged(daemon, "w")
        [report] = daemon.ctl_json("failures")["failures"]
        assert (report["namespace"], report["name"], report["step"]) == ("daemon", "w", 5)
        assert report["user"] == report["reader"]["user"] == "bin"


def test_refused_memory_is_a_warning_and_no_failed_transfer(local):
    daemon = local.daemon({"limits.memory": 2 * MIB})
    put = daemon.ctl("put", "w", "-", "--dtype", "uint8", input=bytes(3 * MIB), check=False)
    assert "RESOURCE_EXHAUSTED" in put.stderr and "limits.memory" in put.stderr
    assert daemon.ctl_json("failures")["failures"] == []
    daemon.wait_for_log(r"refused memory to tensorctl \(pid \d+\) of user .* limits.memory")


def test_a_lost_peer(cluster, parties, name):
    a, b = cluster.pair()
    _, reader = parties(a, b)
    receive = reader.start_receive(a, name, fail_fast=True)
    a.wait_for(parked_requests=1)
    a.kill()
    with fails("UNAVAILABLE"):
        receive.wait()
    assert f"lost the link to {a.name}" in logged(b, name)
    assert reader.frame in logged(b, name)


@pytest.mark.guests
def test_a_failed_completion_is_told_in_words(lab, parties, name):
    # With the default count of 7, Soft-RoCE retries without end.
    a, b = lab.pair({"rdma.retry_count": 2, "rdma.timeout": 18})
    producer, reader = parties(a, b)
    take(producer, reader, "first")
    with lab.cut(), fails("UNAVAILABLE"):
        reader.receive(a, name, fail_fast=True, timeout=30)
    assert "retry counter exceeded" in logged(b, name)
    assert reader.frame in logged(b, name)


def test_deep_stacks_cross_without_their_middle(pair, parties, name):
    producer, reader = parties(*pair)
    producer.fail(name, message="long " * 1000, handle=DEEP)
    with fails("INTERNAL") as error:
        reader.receive(producer.daemon, name, handle=DEEP)
    for stack in error.value.json["producer"], error.value.json["reader"]:
        assert stack["omitted"] + len(stack["frames"]) == DEPTH
        assert (stack["frames"][0]["line"], stack["frames"][-1]["line"]) == (1, DEPTH)
    for daemon in pair:
        assert logged(daemon, name).count(" frames left out ...\n") == 2


def test_source_text_can_be_kept_on_its_host(local, parties, name):
    producer, reader = parties(*local.pair({"daemon.share_source": False}))
    producer.fail(name)
    with fails("INTERNAL"):
        reader.receive(producer.daemon, name)
    assert_both_report(name, producer, reader, producer.frame)
    for party in producer, reader:
        assert party.daemon.log.count("secret") == 1
        assert f"{party.frame}      secret = work(x)" in party.daemon.log


def test_a_useless_handle_or_archive_hides_no_failure(tcp_pair, parties, name):
    a, b = tcp_pair
    producer, reader = parties(a, b)
    producer.fail(name, handle=99999)
    with fails("INTERNAL", "it broke"):
        reader.receive(a, name)
    assert_both_report(name, producer, reader, "handle 99999 is not in its debug table")

    path = a.host.write(f"{a.folder}/damaged.ptl", exported()["scripted"][:-100])
    failure = ["--code", "INTERNAL", "--message", "still told"]
    result = a.ctl("fail", name + "b", *failure, "--debug-info", path, "--handle", 1)
    assert "damaged" in result.stderr
    with fails("INTERNAL", "still told"):
        reader.receive(a, name + "b")


def test_tables_are_shared_and_limited(local, build):
    daemon = local.daemon({"limits.debug_tables": MIB})
    for _ in range(3):
        Party(build, daemon, "rank")
    assert daemon.counters()["debug_tables"] == 1
    stacks = [{"handle": handle, "op": "op"} for handle in range(40_000)]
    path = daemon.host.write(f"{daemon.folder}/large.ptl", zipped(written(build, stacks)))
    with fails("RESOURCE_EXHAUSTED", "limits.debug_tables"):
        daemon.client().add_archive(path)
    daemon.close_clients()
    daemon.wait_for(debug_tables=0, debug_table_bytes=0)


def test_a_storm_is_logged_once_with_a_count(tcp_pair, parties, name):
    a, b = tcp_pair
    _, reader = parties(a, b)
    b.ctl("ping", a.address)
    reader.start_receive(a, name, count=2000)
    a.wait_for(parked_requests=2000)
    reader.client.kill()
    for daemon in a, b:
        daemon.wait_for_log(rf'1999 more transfers failed alike .*"{name}" step 1999')
        assert reader.frame in logged(daemon, name)
        failures = daemon.ctl_json("failures")["failures"]
        assert [each["count"] for each in failures if each["name"] == name] == [2000]


@pytest.mark.parametrize("form", ["text", "json"])
def test_users_text_forges_no_line(local, build, form):
    a, b = local.pair({"daemon.log_format": form})
    producer, reader = Party(build, a, FORGERY), Party(build, b, FORGERY)
    producer.fail(FORGERY, message=FORGERY + "é" * 2000, handle=HOSTILE)
    with fails("INTERNAL") as error:
        reader.receive(a, FORGERY, handle=HOSTILE)
    assert error.value.json["name"] == FORGERY

    for daemon in a, b:
        daemon.wait_for_log(r"(?s)forged.*\n\Z")
        for output in daemon.log, daemon.ctl("failures").stdout:
            assert output.replace("\n", "").isprintable()
            assert not re.search(r"^\s*2025-01-01", output, re.MULTILINE)
        if form == "json":
            [entry] = [e for e in map(json.loads, daemon.log.splitlines()) if "failure" in e]
            assert entry["failure"]["name"] == entry["failure"]["producer"]["process"] == FORGERY
