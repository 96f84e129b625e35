"""Peers that have the key and break the rules, and connections that have no key."""

import contextlib
import re
import resource
import select
import socket
import struct

import pytest
from fake_peer import CONTENT, DUPLICATE, FRAME, HIGHEST_BOOT, LOWEST_BOOT, MESSAGES, FakePeer
from harness import eventually
from harness.raw import framed
from harness.scenes import transfer


@pytest.fixture
def fake():
    with contextlib.ExitStack() as stack:
        yield lambda *daemon, **hello: stack.enter_context(
            contextlib.closing(FakePeer(*daemon, **hello))
        )


@pytest.fixture
def victim(local):
    return local.daemon({"timeouts.peer": "60s"})


@pytest.fixture
def knock():
    """Opens a plain connection to a daemon's port."""
    with contextlib.ExitStack() as stack:

        def connect(daemon):
            host, port = daemon.address.split(":")
            return stack.enter_context(socket.create_connection((host, int(port)), timeout=60))

        yield connect


def sleeps(daemon):
    return int(re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", daemon.proc("status"))[1])


def test_a_join_may_overtake_its_accept(victim, fake):
    peer = fake(victim)
    connection = peer.greet()
    connection.hear("hello")
    token = connection.hear("accept").link
    lanes = {lane.process.stdout: lane for lane in (peer.join(token), peer.join(token))}
    # Only one can wait, so the other's refusal shows that the daemon has read both.
    lanes.pop(select.select(list(lanes), [], [], 60)[0][0]).hear("goodbye")
    connection.say(accept={"session": 1, "link": 1})
    assert lanes.popitem()[1].hear("join").link == token
    victim.wait_for(links_made=1, links_lost=0)


def test_a_hello_that_cannot_be_served_is_told_why(victim, fake):
    for flaw, phrase in [
        ({"version": 9, "oldest_version": 2}, b"versions 2 to 9"),
        ({"features": 5}, b"features 0x2"),
        ({"boot": 0}, b"no boot identity"),
        ({"name": b""}, b"no name"),
        ({"transport": 7}, b"unknown transport"),
    ]:
        assert phrase in fake(victim, **flaw).greet().hear("goodbye").message
    assert victim.status()["peers"] == []


def test_a_newer_daemon_with_an_odd_name_is_welcome(victim, fake):
    name = b"\x1b[2J\nerror: \xff" + b"x" * 1000
    control, _ = fake(victim, version=9, features=255, name=name, streams=10**9).link()
    control.write(framed(b"\xf8\x01\x01"))  # a kind of message from the future
    control.say(goodbye={"message": b"that was all"})
    victim.wait_for_log("that was all")
    assert victim.status()["peers"][0]["name"].startswith("\x1b[2J\nerror: \ufffdxxx")
    assert "\x1b" not in victim.log and "\nerror" not in victim.log


def test_nonsense_ends_the_link_and_nothing_else(local, victim, fake):
    offences = [
        (0, struct.pack("<I", 1 << 30), b"control message of"),
        (0, framed(b"\x0a\x7f"), b"damaged"),
        (0, framed(b"\x12\x00"), b"out of turn"),
        (0, framed(b"\x2a\x01x"), b"out of turn"),
        (1, FRAME.pack(99, 0, 0, 0, 0, 0), b"unknown type"),
        (1, FRAME.pack(CONTENT, 0, 0, 12345, 1, 0) + b"x", b"index 12345"),
        (1, FRAME.pack(MESSAGES, 0, 0, 0, 600, 0) + b"\xee" * 600, b"a bad message"),
    ]
    for boot, (which, data, phrase) in enumerate(offences, LOWEST_BOOT):
        connections = fake(victim, boot=boot).link()
        connections[which].write(data)
        victim.wait_for_log(f"lost the link to fake: .*{phrase.decode()}")
    victim.wait_for(links_lost=len(offences))
    transfer(victim, local.daemon())


def test_half_a_frame_and_then_silence_ends_the_link(local, fake):
    daemon = local.daemon({"timeouts.peer": "1s"})
    control, lane = eventually(fake(daemon).link)
    lane.write(FRAME.pack(MESSAGES, 0, 0, 0, 600, 0)[:9])
    assert b"timeouts.peer" in control.hear("goodbye").message


def test_a_lane_needs_its_links_token_and_joins_once(victim, fake):
    peer = fake(victim)
    control, accept = peer.agree()
    assert b"no link waits" in peer.join(accept.link ^ 2).hear("goodbye").message
    peer.join(accept.link).hear("join")
    assert b"no link waits" in peer.join(accept.link).hear("goodbye").message
    peer.join(accept.link, lane=1).hear("join")
    peer.join(accept.link, lane=1)
    assert b"twice" in control.hear("goodbye").message


def test_the_leader_keeps_its_link(victim, fake):
    peer = fake(victim, boot=HIGHEST_BOOT)
    peer.link()
    second = peer.greet()
    second.hear("hello")
    assert second.hear("goodbye").reason == DUPLICATE
    assert [each["state"] for each in victim.status()["peers"]] == ["up"]


def test_the_follower_gives_up_a_link_that_its_leader_has_lost(victim, fake):
    peer = fake(victim, boot=LOWEST_BOOT)
    first, _ = peer.link()
    eventually(peer.link)
    assert b"given it up" in first.hear("goodbye").message
    victim.wait_for(links_made=2, links_lost=1)


def test_a_storm_of_strangers_is_counted_and_seldom_logged(victim, knock):
    for _ in range(100):
        knock(victim).sendall(b"GET / HTTP/1.1\r\n\r\n")
    victim.wait_for(refused_connections=100)
    victim.wait_for_log("refused a connection from 127.0.0.1")
    assert victim.log.count("refused a connection") < 10


def test_a_silent_stranger_has_a_deadline(local, knock):
    daemon = local.daemon({"timeouts.peer": "200ms"})
    assert knock(daemon).recv(1) == b""
    daemon.wait_for_log("sent no hello")


def test_without_descriptors_the_port_rests_and_then_serves(local, victim, knock):
    pid = victim.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    knock(victim)
    victim.wait_for_log("cannot accept a connection from a peer: Too many open files")
    # A loop that spins never sleeps.
    before = sleeps(victim)
    eventually(lambda: sleeps(victim) > before + 5)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    transfer(victim, local.daemon())
