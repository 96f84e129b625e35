"""Situations that several tests start from."""

import contextlib
from types import SimpleNamespace

from harness.checks import MIB, WAIT, eventually
from harness.client import STATUSES
from harness.raw import RawClient, bytes_meta, memfd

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


@contextlib.contextmanager
def within(daemon, seconds):
    """The block must end before a receive that `daemon` times. Keep the bound generous."""
    timer = daemon.client().start_receive("local", "timer", timeout=seconds)
    yield
    assert timer.cancel().outcome() == "CANCELLED", f"it took more than {seconds} s"


class EndlessCopier:
    """Publishes one MiB a million times over. Copying that keeps a worker busy for minutes.

    It speaks the protocol itself, since the library refuses a destination that overlaps itself.
    """

    def __init__(self, daemon):
        self.daemon, self.client = daemon, RawClient(daemon)
        with memfd(129 * MIB) as file:
            self.client.attach(file)
        source = [{"region": 1, "length": MIB, "count": MIB}]
        publish = {"meta": bytes_meta(MIB * MIB), "ranges": source, "readers": 8}
        self.client.call(name=b"endless", publish=publish)

    def start_copy(self, checksum):
        """Returns the request's id, once the daemon has given it the tensor."""
        before = self.claims()
        buffer = [{"region": 1, "offset": MIB, "length": 128 * MIB}] * 8192
        number = self.client.start(
            name=b"endless", receive={"buffer": buffer, "checksum": checksum}
        )
        eventually(lambda: self.claims() == before + 1)
        return number

    def claims(self):
        return self.daemon.ctl_json("ls", "endless")["tensors"][0]["claimed"]

    def cancel(self, number):
        """Returns the status with which that copy ended."""
        self.client.start(finish={"target": number, "code": STATUSES.index("CANCELLED")})
        while (event := self.client.event()).id != number:
            assert event.id == self.client.last_id or not event.done.code, event
        return STATUSES[event.done.code]
