"""A new feature that meets an old end falls back, or fails and says what to upgrade."""

import sys

import numpy as np
import pytest
from cli_helpers import (
    SAMPLE,
    assert_refused,
    contents,
    get_array,
    listed,
    put_array,
    succeeded,
    write_shards,
)
from harness import KIB, MIB, fails
from harness.scenes import parked
from versions import BOTH_WAYS, run


@pytest.fixture
def new_command_on_old_daemon(new, host, daemons):
    def command(*arguments):
        argv = [new.build / "tensorctl", "--socket", daemons["old"].socket, *arguments]
        return host.run(argv, check=False)

    return command


def test_an_old_daemon_refuses_new_commands(daemons, new_command_on_old_daemon):
    put_array(daemons["old"], "x", SAMPLE)
    for line in [
        "ls --all",
        "namespaces",
        "clear --user root",
        "drain",
        "drain --cancel",
        "upgrade",
        "waits --peers",
        "trace -o /dev/null",
        "get local x -o - --priority low",
        "get local x -o - --wait-for-peer",
        "get local x -o - --wait-for-peer --slice :1",
        "get local x -o - --priority low --stream",
    ]:
        assert_refused(new_command_on_old_daemon(*line.split()), 1, "UNIMPLEMENTED", "upgrade")
    assert listed(daemons["old"]) == [("x", 0)]


def test_an_old_daemon_serves_what_the_library_does(daemons, new_command_on_old_daemon, tmp_path):
    put_array(daemons["old"], "x", SAMPLE[:1])
    put_array(daemons["new"], "x", SAMPLE[1:])
    source = [f"local,{daemons['new'].address}", "x", "--dim", 0, "--slice", ":,1:"]
    result = new_command_on_old_daemon("get", *source, "-o", tmp_path / "x.npy")
    assert result.returncode == 0, result.stderr
    assert np.array_equal(np.load(tmp_path / "x.npy"), SAMPLE[:, 1:])


@pytest.mark.parametrize("option", ["priority='low'", "wait_for_peer=True"])
def test_an_old_daemon_refuses_new_options_in_python(new, daemons, option):
    program = f"""if True:
        import sys, tensord
        try:
            tensord.connect(sys.argv[1]).receive("local", "x", {option})
        except tensord.UnimplementedError as error:
            print(error)
    """
    assert "upgrade" in run(sys.executable, "-c", program, daemons["old"].socket, env=new.package)


def test_an_old_peer_serves_a_low_priority_reader_that_waited_for_it(local, old, new):
    source, destination = old.daemon(local), new.daemon(local)
    source.stop()
    flags = ["--wait-for-peer", "--priority", "low", "--timeout", "10m", "--format", "raw"]
    reader = destination.start_ctl("get", source.address, "x", "-o", "-", *flags)
    destination.wait_for(receives=1)
    sent = np.arange(MIB, dtype="i4")
    put_array(source.start(), "x", sent)
    result = reader.finish(text=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout == sent.tobytes()


def test_old_clients_and_peers_ride_out_an_upgrade(cluster, old, new):
    upgraded, peer = new.daemon(cluster), old.daemon(cluster, on=1)
    old_client = old.client_of(upgraded)
    loan = old_client.publish("lent", buffer=old_client.alloc(MIB, seed=2), lend=True)
    outgoing = parked(peer, old_client, "theirs", seed=3)
    incoming = parked(upgraded, peer.client(), "ours", seed=4)
    upgraded.ctl("upgrade")

    peer.client().receive(None, reference=loan.reference, seed=2)
    assert loan.released() == "read"
    peer.client().publish("theirs", 4 * KIB, seed=3)
    old_client.publish("ours", 4 * KIB, seed=4)
    outgoing.wait()
    incoming.wait()


def test_a_drain_refuses_an_old_client_and_serves_an_old_peer(old, daemons):
    draining = daemons["new"]
    put_array(draining, "x", SAMPLE)
    assert draining.ctl("drain", "--timeout", "1ms", check=False).returncode == 1
    with fails("UNAVAILABLE", "drain"):
        old.client_of(draining).publish("y")
    assert np.array_equal(get_array(daemons["old"], draining.address, "x"), SAMPLE)
    succeeded(draining.start_ctl("drain"))


@pytest.mark.parametrize("writer, reader", BOTH_WAYS)
def test_shards_keep_their_layout_between_versions(daemons, tmp_path, writer, reader):
    daemons[writer].ctl("put", "model", write_shards(tmp_path / "in"))
    daemons[reader].ctl("get", daemons[writer].address, "model", "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "in")


def test_an_old_daemon_refuses_shards_and_queues(new, daemons):
    on_old, on_new = new.client_of(daemons["old"]), daemons["new"].client()
    shard = {"rank": 0, "ranks": 1, "run": "a", "whole": [64], "offset": [0]}
    for options in shard, {"queue": True}:
        with fails("UNIMPLEMENTED", "upgrade"):
            on_old.publish("x", **options)
    for client, host in (on_old, "new"), (on_new, "old"):
        with fails("UNIMPLEMENTED", "upgrade"):
            client.start_on_hosts("pull", [daemons[host]], "x").wait()
        with fails("UNIMPLEMENTED", "upgrade"):
            client.query("list", peer=daemons[host].address)
    on_new.publish("x", queue=True)
    on_new.start_on_hosts("pull", daemons.values(), "x", seed=1).wait()
    assert daemons["new"].counters()["links_lost"] == 0


def test_an_old_reader_refuses_shards(daemons):
    shard = {"rank": 0, "ranks": 1, "run": "a", "whole": [64], "offset": [0]}
    daemons["new"].client().publish("x", keep=True, **shard)
    for name, phrases in [
        ("x", ["FAILED_PRECONDITION", "in shards"]),
        ("x/@a/0", ["UNIMPLEMENTED", "its version is 2"]),
    ]:
        result = daemons["old"].ctl("stat", daemons["new"].address, name, check=False)
        assert_refused(result, 1, *phrases, report=True)


def test_an_old_peer_is_left_out_of_a_trace_and_of_the_waits(daemons, tmp_path):
    put_array(daemons["old"], "x", SAMPLE)
    get_array(daemons["new"], daemons["old"].address, "x")
    traced = daemons["new"].ctl("trace", "--peers", "--duration", "1ms", "-o", tmp_path / "t.json")
    assert "the trace lacks" in traced.stderr and "upgrade" in traced.stderr
    assert "upgrade" in daemons["new"].ctl("waits", "--peers").stdout


@pytest.mark.parametrize("older", ["producer's daemon", "reader's daemon"])
def test_a_failure_with_causes_reaches_the_reader_through_an_old_daemon(new, daemons, older):
    program = """if True:
        import sys, tensord
        producer, reader = map(tensord.connect, sys.argv[1:])
        try:
            with producer.producing("x"):
                raise ValueError("the outer one") from KeyError("cause " * 9000)
        except ValueError:
            print(reader.receive_async(producer.address, "x", details=True).exception())
    """
    order = ["old", "new"] if older == "producer's daemon" else ["new", "old"]
    sockets = [daemons[each].socket for each in order]
    report = run(sys.executable, "-c", program, *sockets, env=new.package)
    assert "ValueError: the outer one" in report and 'File "<string>", line 6' in report


def test_an_old_reader_gets_the_whole_of_a_step_that_has_a_delta(new, daemons, tmp_path):
    program = """if True:
        import sys, numpy, tensord
        td, x = tensord.connect(sys.argv[1]), numpy.arange(1 << 20, dtype="i4")
        for step in range(2):
            x[7] = step
            td.publish("x", x, step, keep=True, delta=True)
            td.publish("group", {"x": x}, step, keep=True, delta=True)
    """
    run(sys.executable, "-c", program, daemons["new"].socket, env=new.package)
    wanted = np.arange(1 << 20, dtype="i4")
    wanted[7] = 1
    source = daemons["new"].address
    assert np.array_equal(get_array(daemons["old"], source, "x", "--step", 1), wanted)
    for reader, daemon in daemons.items():
        daemon.ctl("get", source, "group", "--step", 1, "-o", tmp_path / f"{reader}.safetensors")
    files = [(tmp_path / f"{reader}.safetensors").read_bytes() for reader in daemons]
    assert files[0] == files[1] and files[0].endswith(wanted.tobytes())
