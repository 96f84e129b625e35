"""An old and a new daemon exchange tensors, over TCP and in the lab."""

import pytest
from harness import KIB, MIB, fails
from harness.scenes import parked
from versions import BOTH_WAYS


def exchange(source, destination, transport):
    producer, reader = source.client(), destination.client()
    for size in (0, 1, 4 * KIB, 100 * KIB + 1, 3 * MIB):
        for step in range(2):  # the second finds the shape in the reader's cache
            producer.publish(f"size{size}", size, seed=step + 1, step=step, checksum=bool(step))
            reader.receive(source, f"size{size}", seed=step + 1, step=step)
    assert [peer["transport"] for peer in destination.status()["peers"]] == [transport]

    early = parked(source, reader, "lent", seed=5, into=reader.alloc(MIB))
    loan = producer.publish("lent", buffer=producer.alloc(MIB, seed=5), lend=True)
    early.wait()
    assert loan.released() == "read"

    reference = producer.publish("named", 64 * KIB, seed=6, user_data=b"mine").reference
    assert reader.receive(source, "named", mode="stat").user_data == b"mine"
    reader.receive(None, reference=reference, seed=6)
    with fails("NOT_FOUND"):
        reader.receive(None, reference=reference)

    producer.fail("broken", "DATA_LOSS", "the disk is gone")
    with fails("DATA_LOSS", "the disk is gone"):
        reader.receive(source, "broken")

    with fails("CANCELLED"):
        parked(source, reader, "cancelled").cancel().wait()
    producer.publish("cancelled", 4 * KIB, seed=7)
    reader.receive(source, "cancelled", seed=7)

    producer.publish("burst", 32 * KIB, count=100).tally(100)
    burst = reader.start_receive(source, "burst", count=100)
    assert burst.tally(100, seed=1, size=32 * KIB) == {"OK": 100}


def exchange_both_ways(cluster, versions, names, settings=None):
    dialler, listener = (
        versions[name].daemon(cluster, settings, on) for on, name in enumerate(names)
    )
    exchange(listener, dialler, cluster.transport)
    exchange(dialler, listener, cluster.transport)


@pytest.mark.parametrize("names", BOTH_WAYS, ids="-dials-".join)
def test_tensors_cross_both_ways(cluster, versions, names):
    exchange_both_ways(cluster, versions, names)


@pytest.mark.parametrize("names", BOTH_WAYS, ids="-dials-".join)
def test_tensors_cross_both_ways_unencrypted(local, versions, names):
    exchange_both_ways(local, versions, names, {"tcp.encrypt": False})
