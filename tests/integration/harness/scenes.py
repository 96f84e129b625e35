"""Situations that several tests start from."""

from types import SimpleNamespace

from harness.checks import WAIT, eventually

UNTOUCHED = 0xBAD


def await_parking(source, op, total, timeout=WAIT):
    """The library works only inside calls, so this keeps calling until `source` holds `total`."""

    def has_arrived():
        assert op.outcome(0) is None, op.answer
        return source.counters()["parked_requests"] == total

    eventually(has_arrived, timeout)


def parked(source, reader, name, **options):
    """Starts a receive, and returns it once it waits at `source`."""
    before = source.counters()["parked_requests"]
    op = reader.start_receive(source, name, **options)
    await_parking(source, op, before + options.get("count", 1))
    return op


def stalled_transfer(source, destination, size, **options):
    """Lends "x", of seed 1, to a frozen `destination`, which the caller thaws.

    Over TCP the sender is then stuck in the middle. Over RDMA the adapter goes on writing.
    """
    producer, reader = source.client(), destination.client()
    lent, buffer = producer.alloc(size, seed=1), reader.alloc(size, seed=UNTOUCHED)
    # With the shape known and the memory registered, the publish starts the content at once.
    first = producer.publish("x", buffer=lent, lend=True, step=-1)
    reader.receive(source, "x", seed=1, into=buffer, step=-1)
    assert first.released() == "read"
    buffer.fill(UNTOUCHED)
    receive = parked(source, reader, "x", seed=1, into=buffer, **options)
    destination.freeze()
    publish = producer.publish("x", buffer=lent, lend=True)
    return SimpleNamespace(
        producer=producer, reader=reader, lent=lent, buffer=buffer, receive=receive, publish=publish
    )


def transfer(source, destination, name="proof", size=4096, **credentials):
    """Moves one tensor between new clients: both daemons still work."""
    producer, reader = source.client(**credentials), destination.client(**credentials)
    producer.publish(name, size, seed=77)
    reader.receive(source, name, seed=77)
    for daemon, client in ((source, producer), (destination, reader)):
        daemon.clients.remove(client)
        client.close()
