"""Peers that start late, priorities and namespaces."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensord
from support import PATIENCE, numbers, same

X = numbers(4, 8)


def readers_of(td, peer, **options):
    """Every way to ask for a tensor. Each gives X."""
    options["timeout"] = PATIENCE
    return [
        lambda: td.receive(peer, "x", **options),
        lambda: td.receive_async(peer, "x", index=..., **options).result(),
        lambda: td.gather([peer], "x", **options),
        lambda: td.receive_broadcast(peer, "x", hosts=[td.address], **options),
        lambda: dict(td.receive_stream(peer, "s", **options))["x"],
    ]


def serve(td):
    td.publish("x", X, keep=True)
    td.publish_stream("s", {"x": X}, timeout=PATIENCE)


def test_a_peer_that_starts_late_is_waited_for_on_request(start_daemon):
    daemon = start_daemon(**{"timeouts.peer": "1s"})  # for which a refusing peer is tried anyway
    with socket.socket() as reserved, daemon, ThreadPoolExecutor(8) as pool:
        reserved.bind(("127.0.0.1", 0))  # it refuses, since it does not listen
        peer = f"127.0.0.1:{reserved.getsockname()[1]}"
        with daemon.connect(framework="numpy") as td:
            jobs = [pool.submit(each) for each in readers_of(td, peer, wait_for_peer=True)]
            described = td.stat_async(peer, "x", timeout=PATIENCE, wait_for_peer=True)
            with pytest.raises(tensord.UnavailableError, match="wait_for_peer"):
                td.receive(peer, "x", timeout=PATIENCE)
            reserved.close()
            with start_daemon(**{"daemon.listen": peer}) as late, late.connect() as source:
                serve(source)
                assert all(same(job.result(), X) for job in jobs)
                assert described.result().tensor.shape == X.shape


def test_every_receive_takes_a_priority(a, b):
    for receive in readers_of(b, a.address, priority="high"):
        with pytest.raises(tensord.InvalidArgumentError, match="\"low\", not 'high'"):
            receive()
    with ThreadPoolExecutor() as pool:
        source = pool.submit(serve, a)
        assert all(same(receive(), X) for receive in readers_of(b, a.address, priority="low"))
        source.result()


def test_a_user_lists_their_namespaces(a):
    own = a.publish("x", X).namespace
    a.publish("x", X, namespace=f"{own}/job17")
    try:
        assert [each["namespace"] for each in a.namespaces()] == [own, f"{own}/job17"]
    finally:
        a.clear("", namespace=f"{own}/job17")
