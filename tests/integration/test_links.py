"""Making, choosing, watching and forgetting links, and ping."""

import socket

import pytest
from harness import MIB, eventually, fails
from harness.scenes import parked, transfer
from operating import OTHER_KEY, failed_checks, reload


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def peers(daemon):
    return {peer["name"]: peer for peer in daemon.status()["peers"]}


def test_both_sides_dialling_at_once_make_one_link(cluster):
    a, b = cluster.pair()
    on_a, on_b = a.client(), b.client()
    on_a.publish("x", MIB, seed=1)
    on_b.publish("x", MIB, seed=2)
    with b.frozen():
        from_b = on_a.start_receive(b, "x", seed=2, fail_fast=True)
        eventually(lambda: peers(a)[b.address]["state"] == "connecting" if peers(a) else False)
        a.freeze()
    from_a = on_b.start_receive(a, "x", seed=1, fail_fast=True)
    eventually(lambda: a.address in peers(b))
    a.thaw()
    from_a.wait()
    from_b.wait()
    for daemon, other in (a, b), (b, a):
        daemon.wait_for(links_made=1, links_lost=0)
        assert list(peers(daemon)) == [other.name]
        peer = peers(daemon)[other.name]
        assert (peer["state"], peer["transport"]) == ("up", cluster.transport)
        assert (peer["sent_bytes"], peer["received_bytes"]) == (MIB, MIB)
        assert peer["release"] == other.status()["version"] and "upgrade" in peer["features"]


def test_every_spelling_of_an_address_shares_a_link_and_ones_own_needs_none(local):
    a = local.daemon()
    b = local.daemon(config=f"[peers]\nfirst = {a.address}\n")
    for spelling in "first", a.address, a.address.replace("127.0.0.1", "localhost"):
        answer = b.ctl_json("ping", spelling)
        assert (answer["peer"], answer["name"], answer["transport"]) == (spelling, a.name, "tcp")
    for spelling in "local", b.address:
        assert b.ctl_json("ping", spelling)["transport"] == "local"
    assert b.counters()["links_made"] == 1
    assert list(peers(b)) == ["first"]


def test_a_named_peer_is_listed_once_whoever_dials(local, closed_port):
    a = local.daemon()
    b = local.daemon(config=f"[peers]\nfirst = {a.address}\ngone = {closed_port}\n")
    assert {name: peer["state"] for name, peer in peers(b).items()} == {
        "first": "idle",
        "gone": "idle",
    }
    a.ctl("ping", b.address)
    assert "UNAVAILABLE" in b.ctl("ping", "gone", check=False).stderr
    assert {name: peer["state"] for name, peer in peers(b).items()} == {
        "first": "up",
        "gone": "down",
    }
    assert "Connection refused" in peers(b)["gone"]["error"]


def test_a_name_that_is_pointed_elsewhere_leaves_its_waiting_receives_alone(local):
    old, new = local.pair()
    daemon = local.daemon({"timeouts.peer": "60s"}, config=f"[peers]\nsource = {old.address}\n")
    reader = daemon.client()
    early = reader.start_receive("source", "x", seed=1)
    old.wait_for(parked_requests=1)
    reload(daemon, f"[peers]\nsource = {new.address}\n")
    new.client().publish("x", seed=2)
    reader.receive("source", "x", seed=2)
    old.client().publish("x", seed=1)
    early.wait()


def test_a_wrong_key_fails_at_once_and_both_sides_say_so(local):
    a, b = local.daemon(), local.daemon(key=OTHER_KEY)
    with fails("UNAUTHENTICATED", a.address, "cluster key"):
        b.client().receive(a, "x")
    a.wait_for_log("UNAUTHENTICATED: refused a connection .* cluster key")
    b.wait_for_log("UNAUTHENTICATED: cannot reach .* cluster key")
    assert "key file" in failed_checks(b, a.address)["peer key"]
    assert a.status()["peers"] == []


def test_any_key_is_accepted_and_the_first_dials(local):
    old = local.daemon()
    both = local.daemon(key=OTHER_KEY + "5a" * 32)
    assert "UNAUTHENTICATED" in both.ctl("ping", old.address, check=False).stderr
    transfer(both, old, size=MIB)
    transfer(both, local.daemon(key=OTHER_KEY))


def test_a_server_with_only_a_certificate_is_not_trusted(local, host):
    folder = host.scratch()
    files = ["-key", f"{folder}/key", "-cert", f"{folder}/certificate"]
    host.run(
        ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=node1"]
        + ["-keyout", files[1], "-out", files[3]]
    )
    server = host.spawn(["openssl", "s_server", "-accept", "127.0.0.1:0", *files])
    try:
        while not (line := server.readline(60)).startswith("ACCEPT"):
            pass
        with fails("UNAUTHENTICATED"):
            local.daemon().client().receive(line.split()[1], "x")
    finally:
        server.kill_group()


def test_a_receive_waits_for_a_daemon_that_starts_late(local):
    a, b = local.pair()
    a.stop()
    receive = b.client().start_receive(a, "x", seed=1)
    b.wait_for_log("Connection refused")
    a.start().client().publish("x", seed=1)
    receive.wait()


def test_nothing_but_refusals_ends_the_wait(local, closed_port):
    daemon = local.daemon({"timeouts.peer": "200ms"})
    with fails("UNAVAILABLE", closed_port, "Connection refused"):
        daemon.client().receive(closed_port, "x")
    assert daemon.log.count("warning: UNAVAILABLE: cannot reach") == 1


@pytest.mark.parametrize("wishes", [(False, True), (True, False), (False, False)])
def test_either_side_can_insist_on_encryption(local, wishes):
    a, b = (
        local.daemon({"tcp.encrypt": wish, "tcp.streams": 3 + on}) for on, wish in enumerate(wishes)
    )
    transfer(a, b, size=4 * MIB)
    assert peers(a)[b.name]["encrypted"] == peers(b)[a.name]["encrypted"] == any(wishes)
    a.wait_for(tcp_sent_bytes=4 * MIB, copied_bytes=4 * MIB if any(wishes) else 0)


def test_ipv6_and_wildcards(local):
    a = local.daemon({"daemon.listen": "[::]:0", "daemon.advertise": "::1"})
    assert a.address.startswith("[::1]:")
    transfer(a, local.daemon(), size=MIB)
    assert (
        local.daemon().ctl_json("ping", a.address.replace("[::1]", "127.0.0.1"))["name"] == a.name
    )


def test_an_idle_link_closes_unless_a_request_waits_and_is_then_forgotten(local):
    brief = {"timeouts.peer": "2s", "timeouts.idle_link": "100ms", "timeouts.lease": "100ms"}
    a, b, c = (local.daemon(brief) for _ in range(3))
    waiting = parked(c, b.client(), "late", seed=1)
    transfer(a, b, size=MIB)
    eventually(lambda: not peers(a) and list(peers(b)) == [c.name])
    c.client().publish("late", seed=1)
    waiting.wait()
    transfer(a, b)
    b.wait_for(links_made=3, links_lost=0)


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.long)])
def test_peers_that_come_once_leave_nothing(local, count):
    daemon = local.daemon({"timeouts.lease": "100ms", "timeouts.peer": "60s"})
    producer = daemon.client()
    producer.publish("x", MIB, keep=True)
    daemon.wait_for(clients=2)
    before = daemon.descriptors()
    for _ in range(count):
        visitor = local.daemon()
        visitor.client().receive(daemon, "x", seed=1)
        visitor.close_clients()
        visitor.kill()
    eventually(lambda: not peers(daemon) and daemon.descriptors() <= before)
    threads = daemon.host.listdir(f"/proc/{daemon.process.pid}/task")
    assert "tensord-bulk\n" not in [daemon.proc(f"task/{thread}/comm") for thread in threads]


@pytest.mark.parametrize("dialler", ["watcher", "watched"])
def test_a_named_peer_is_down_from_its_death_until_it_is_back(local, dialler):
    watched = local.daemon()
    brief = {"timeouts.peer": "1s", "timeouts.lease": "50ms"}
    watcher = local.daemon(brief, config=f"[peers]\nfirst = {watched.address}\n")
    if dialler == "watcher":
        watcher.ctl("ping", "first")
    else:
        watched.ctl("ping", watcher.address)
    watched.kill()
    eventually(lambda: peers(watcher)["first"]["release"] is None)  # its lease is over
    eventually(lambda: peers(watcher)["first"]["state"] == "down")
    watched.start()
    eventually(lambda: peers(watcher)["first"]["state"] == "up")
    watched.stop()
    eventually(lambda: peers(watcher)["first"]["state"] == "idle")


def test_a_restarted_peer_replaces_its_old_record(local):
    a, b = local.pair()
    b.ctl("ping", a.address)
    b.kill()
    eventually(lambda: peers(a)[b.name]["state"] == "down")
    b.start().ctl("ping", a.address)
    assert [peer["state"] for peer in a.status()["peers"]] == ["up"]


def test_a_congestion_control_that_the_kernel_lacks_is_reported(local):
    daemon = local.daemon({"tcp.congestion": "nonesuch"})
    daemon.wait_for_log("tcp.congestion = nonesuch is ignored")
    transfer(daemon, local.daemon({"tcp.congestion": "reno"}))
