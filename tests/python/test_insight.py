"""Where the time went, and why a receive hangs."""

import collections
import getpass
import json
import logging
import subprocess
import threading
import time

import numpy as np
import pytest
import tensord
from support import CHECKOUT, PATIENCE, await_parked, eventually, frozen, numbers


def tensorctl(td, *arguments):
    command = [tensord.daemon.program("tensorctl"), "--socket", td.socket, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_timeline(path):
    """Checks the Trace Event format's rules. Gives each track's slices, and the arrows' ends."""
    events = json.loads(path.read_text())["traceEvents"]
    titles = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    rows, ends = collections.defaultdict(list), collections.defaultdict(dict)
    for event in events:
        assert event["ph"] in "MXsf" and isinstance(event["name"], str)
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            event["from"], event["to"] = (
                round(1e3 * t) for t in (event["ts"], event["ts"] + event["dur"])
            )
            rows[event["pid"], event["tid"]].append(event | {"track": titles[event["pid"]]})
    for row in rows.values():
        around = []
        for event in sorted(row, key=lambda each: (each["from"], -each["to"])):
            around = [outer for outer in around if outer["to"] > event["from"]]
            assert all(event["to"] <= outer["to"] for outer in around), "slices must nest"
            around.append(event)
    for event in events:
        if event["ph"] in "sf":
            time_ns = round(1e3 * event["ts"])
            [ends[event["id"]][event["ph"]]] = [
                each
                for each in rows[event["pid"], event["tid"]]
                if each["cat"] != "phase" and each["from"] <= time_ns < each["to"]
            ]
    slices = [event for row in rows.values() for event in row]
    return slices, [(each["s"], each["f"]) for each in ends.values()]


@pytest.mark.parametrize("way", ["new", "copied", "sliced", "hosts"])
def test_details_keep_waiting_apart_from_moving(a, b, way):
    x = numbers(512, 1024)
    options = {"copied": {"out": np.zeros_like(x)}, "sliced": {"index": np.s_[:256]}}.get(way, {})
    for step in 0, 1:  # the second knows the shape beforehand
        before, start = b.status()["counters"], time.monotonic()
        source = [a.address] if way == "hosts" else a.address
        future = b.receive_async(source, "x", step, details=True, **options)
        await_parked(a)
        parked = time.monotonic()
        time.sleep(0.02)
        waited = time.monotonic() - parked
        a.publish("x", x, step)
        timing = future.result().timing
        assert waited <= timing.publish_wait and sum(timing[1:]) <= time.monotonic() - start
        assert timing.snapshot > 0 and timing.wire > 0 and (timing.copy > 0 or way != "copied")
        grown = {name: count - before[name] for name, count in b.status()["counters"].items()}
        assert grown["wire_microseconds"] > 0
        assert way in ("sliced", "hosts") or grown["publish_wait_microseconds"] >= 1e6 * waited


def test_a_trace_has_phases_links_and_arrows(a, b, tmp_path):
    name, out = 'x "\x1b', np.zeros((512, 1024), "f4")
    with b.trace(path := tmp_path / "step.json", peers=[a.address, b.address]):
        early = [b.receive_async(a.address, "small", step) for step in range(50)]
        for step in range(50):
            a.publish("small", numbers(4), step)
        [future.result() for future in early]
        a.publish(name, numbers(512, 1024), 7)
        b.receive(a.address, name, 7, out=out)
        b.receive_async(a.address, "never", timeout=0.01).exception()
    slices, arrows = read_timeline(path)
    assert "\x1b" not in path.read_text() and len(arrows) == 51
    for tail, head in arrows:
        assert (tail["cat"], head["cat"]) == ("publish", "receive")
        assert all(tail["args"][key] == head["args"][key] for key in ("name", "step", "bytes"))
    [large] = [head for _, head in arrows if head["args"]["name"] == name]
    assert large["args"]["transport"] == "tcp" and "test_insight.py:" in large["args"]["line"]
    assert {each["name"] for each in slices if each["cat"] == "phase"} >= {
        "snapshot",
        "waiting for the publish",
        "on the wire",
        "copying out",
    }
    assert sum(each["track"].startswith("link ") for each in slices) == 51
    [failed] = [each for each in slices if each["name"] == "receive never"]
    assert failed["args"]["status"] == "DEADLINE_EXCEEDED"


def test_a_trace_of_one_host_shows_what_it_sent_and_survives_an_exception(a, b, tmp_path, caplog):
    with pytest.raises(KeyError), a.trace(path := tmp_path / "t.json", peers=["127.0.0.1:1"]):
        b.receive(a.publish("x", numbers(64)))
        raise KeyError
    assert [each["cat"] for each in read_timeline(path)[0] if each["cat"] != "phase"] in (
        ["publish", "move"],
        ["move", "publish"],
    )
    assert "the trace lacks 127.0.0.1:1" in caplog.text
    with pytest.raises(tensord.NotFoundError), a.trace(tmp_path / "missing/t.json"):
        pytest.fail("the block ran though its trace could not be written")


@pytest.mark.filterwarnings("ignore")
def test_calls_appear_under_the_profiler(a, b, torch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        a.publish("x", numbers(2))
        b.receive(a.address, "x")
    assert {"tensord.publish", "tensord.receive"} <= {event.name for event in profile.events()}


def test_a_long_wait_is_logged_once_and_a_patient_one_never(start_daemon, caplog):
    caplog.set_level(logging.WARNING, "tensord")
    with (
        start_daemon() as first,
        start_daemon() as second,
        start_daemon() as third,
        first.connect() as a,
        second.connect() as b,
        third.connect() as c,
    ):
        a.publish("weights", numbers(1))
        a.publish("elsewhere", numbers(1), namespace=f"{getpass.getuser()}/job7")
        b.publish("at home", numbers(1))
        b.ping(c.address)
        quiet = [b.pull_async([a.address], "queue", timeout=600)]
        subscriber = threading.Thread(target=follow, args=[b, a.address], daemon=True)
        subscriber.start()
        await_parked(a, 2)
        with frozen(third):
            asked = [(a, "wieghts"), (a, "elsewhere"), (a, "at home"), (c, "frozen")]
            loud = [b.receive_async(td.address, name, timeout=600) for td, name in asked]
            eventually(lambda: len(caplog.messages) >= len(asked))
            assert [each["phase"] for each in b.waits()["receives"]][-1] == "the peer is silent"
        [future.cancel() for future in quiet + loud]
    hints = ['did you mean "weights"', '/job7"', "reader's own host", "the peer is silent"]
    assert len(caplog.messages) == len(hints)
    for hint, message in zip(hints, caplog.messages, strict=True):
        assert hint in message and "test_insight.py:" in message


def follow(td, host):
    with pytest.raises(tensord.Error):
        next(td.subscribe([host], "policy"))


def test_a_timeout_says_that_a_frozen_peer_is_silent(start_daemon):
    with start_daemon() as daemon, start_daemon(**{"timeouts.grace": "200ms"}) as own:
        with own.connect() as td:
            td.ping(daemon.address)
            with frozen(daemon):
                error = td.receive_async(daemon.address, "x", timeout=0.05).exception()
    assert "the peer is silent" in error.message and "waiting for the publish" not in str(error)


STAGE = f"""
    sys.path.insert(0, {str(CHECKOUT / "examples/python")!r})
    import pipeline, torch
    number, hosts = int(sys.argv[2]), sys.argv[3:]
    td = tensord.connect(sys.argv[1], process=f"stage{{number}}")
    stage = pipeline.Stage(pipeline.Transformer(), number, 3)
    before, _, after = [None, *hosts, None][number : number + 3]
    def slow(*_):
        hook.remove()
        print(flush=True)
        input()
    def needs_labels(*_):
        td.receive(hosts[0], "labels", 1, timeout=600)  # which the first stage sends too late
    print(flush=True)
    input()
    if number == 1:
        hook = stage.register_forward_pre_hook(slow)
    pipeline.run_step(td, stage, before, after, 0)
    if number == 2:
        stage.register_forward_pre_hook(needs_labels)
    print(flush=True)
    input()
    pipeline.run_step(td, stage, before, after, 1)
    td.publish("labels", torch.ones(1), 1)
"""


def test_a_slow_stage_and_a_deadlock_are_each_explained_by_one_command(
    start_daemon, script, tmp_path
):
    def survey():
        return json.loads(tensorctl(td, "waits", "--peers", "--json"))

    def release(*stages):
        for stage in stages:
            print(file=stage.stdin, flush=True)

    daemons = [start_daemon(**{"daemon.name": f"node{number}"}) for number in range(3)]
    hosts = [daemon.address for daemon in daemons]
    stages = [script(STAGE, each.socket, str(n), *hosts) for n, each in enumerate(daemons)]
    with daemons[0], daemons[1], daemons[2], daemons[0].connect() as td:
        for stage in stages:
            stage.stdout.readline()
        with td.trace(path := tmp_path / "slow.json", peers=hosts):
            release(*stages)
            stages[1].stdout.readline()
            eventually(lambda: [len(each["waits"]) for each in survey()["chains"]] == [2])
            told = tensorctl(td, "waits", "--peers")
            release(stages[1])
            for stage in stages:
                stage.stdout.readline()
        assert told.startswith(f"Waiting for stage1 (pid {stages[1].pid}) on node1, which is")
        assert told.count("pipeline.py:") == 2 and "Deadlock" not in told
        slices, arrows = read_timeline(path)
        waits = [each for each in slices if each["name"] == "waiting for the publish"]
        longest = sorted(waits, key=lambda each: -each["dur"])[:2]
        assert {each["track"].split()[1] for each in longest} == {"stage0", "stage2"}
        assert len(arrows) == 12

        release(*stages)
        eventually(lambda: [len(each["cycle"]) for each in survey()["deadlocks"]] == [3])
        told = tensorctl(td, "waits", "--peers")
        assert told.startswith("Deadlock") and told.count("pipeline.py:") == 2
        assert all(f"stage{n} (pid {each.pid}) on node{n}" in told for n, each in enumerate(stages))
        assert '"labels" step 1 from node0' in told and "in needs_labels" in told

        with frozen(daemons[2]):
            told = tensorctl(td, "waits", "--peers", "--timeout", "200ms")
        assert "Waiting for node2, which is silent" in told
        for stage in stages:
            stage.kill()


def test_a_timeout_inside_a_cycle_says_so_and_a_prefetch_is_no_cycle(start_daemon):
    with start_daemon() as first, start_daemon() as second:
        with first.connect(process="left") as a, second.connect(process="right") as b:
            prefetch = b.receive_async(a.address, "ping", timeout=PATIENCE)
            with pytest.raises(TimeoutError) as caught:
                a.receive(b.address, "pong", timeout=0.5)
            assert "deadlock" not in str(caught.value)

            waiter = threading.Thread(target=prefetch.exception)
            waiter.start()
            eventually(lambda: b.waits()["receives"][0]["blocking"])
            with pytest.raises(TimeoutError) as caught:
                a.receive(b.address, "pong", timeout=2)
            prefetch.cancel()
            waiter.join()
    said = caught.value.message.partition("this is a deadlock: ")[2]
    assert said.startswith("left (pid") and '"pong"' in said
    assert "; right (pid" in said and '"ping"' in said and said.count("test_insight.py:") == 2


def test_the_command_records_the_hosts_that_this_one_leads_to(a, b, c, tmp_path):
    b.receive(a.publish("warm", numbers(1)))
    c.receive(b.publish("warm", numbers(1)))
    command = [tensord.daemon.program("tensorctl"), "--socket", a.socket, "trace", "--peers"]
    command += ["--duration", "10m", "-o", path := tmp_path / "host.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        while "recording" not in recorder.stderr.readline():
            assert recorder.poll() is None
        c.receive(b.publish("far", numbers(1)))
        eventually(lambda: c.status()["counters"]["receives"] == 0)
        recorder.terminate()
    assert recorder.returncode == 0
    assert [head["name"] for _, head in read_timeline(path)[1]] == ["receive far"]
