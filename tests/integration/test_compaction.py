"""Tensors that a client leaves behind do not hold its large regions."""

from harness import KIB, MIB, eventually, pattern
from harness.raw import RawClient, bytes_meta, memfd, request

REGION = 32 * MIB
SLACK = 128 * KIB


def leave(daemon, client):
    daemon.clients.remove(client)
    client.close()


def lend(client, buffer, name, size, **options):
    ranges = options.pop("ranges", None) or [buffer.range(0, size)]
    return client.publish(name, size, ranges=ranges, lend=True, **options)


def await_memory_below(daemon, size):
    eventually(lambda: daemon.counters()["memory_bytes"] <= size)


def test_small_tensors_move_out_of_a_large_region(cluster):
    a, b = cluster.pair()
    job = a.client()
    buffer, full = job.alloc(REGION // 4, seed=5, kind="memfd"), job.alloc(KIB, 6, kind="memfd")
    reference = lend(job, buffer, "plain", 1001, keep=True, checksum=True).reference
    pieces = [buffer.range(7, 100, indexes=[900, 2], stride=4096), full.range(0, KIB)]
    lend(job, buffer, "pieces", 200 + KIB, ranges=pieces)
    reader = b.client()
    reader.receive(a, "plain", seed=5)
    leave(a, job)
    await_memory_below(a, SLACK)
    assert a.counters()["compacted_bytes"] == 1201

    reader.receive(None, reference=reference, seed=5)
    got = reader.receive(a, "pieces")
    got.check(5, length=100, origin=7 + 900 * 4096)
    got.check(5, offset=100, length=100, origin=7 + 2 * 4096)
    got.check(6, offset=200, length=KIB)


def test_a_region_is_compacted_once_readers_have_emptied_most_of_it(local):
    daemon = local.daemon()
    job, reader = RawClient(daemon), daemon.client()
    with memfd(REGION) as file:
        file.write(pattern(5, 100))
        job.attach(file)

    def of_size(size):
        return {"meta": bytes_meta(size), "ranges": [{"region": 1, "length": size}]}

    small = [request(id=9 + n, name=b"small", step=n, publish=of_size(100)) for n in range(1500)]
    job.send(b"".join(small))
    job.call(name=b"large", publish=of_size(REGION - MIB))
    leave(daemon, job)
    daemon.wait_for(clients=2)
    assert daemon.counters()["compacted_bytes"] == 0
    reader.receive("local", "large", mode="decline")
    await_memory_below(daemon, 2 * 1500 * 100 + SLACK)
    for step in (0, 1023, 1024, 1499):
        reader.receive("local", "small", step=step, seed=5)


def test_a_read_in_flight_keeps_the_old_region_until_it_ends(local):
    a, b = local.pair({"limits.arriving": "1M"})
    job, reader, mapper = a.client(), b.client(), a.client()
    size = 12 * MIB
    lend(job, job.alloc(REGION, seed=5, kind="memfd"), "x", size, keep=True)
    mapping = mapper.receive("local", "x", mode="map")
    reader.query("ping", a.address)
    into = reader.alloc(size)
    with a.frozen():
        receive = reader.start_receive(a, "x", seed=5, into=into)
        b.wait_for(tensor_requests_sent=1)
        b.freeze()
    a.wait_for(parked_requests=2)
    leave(a, job)
    a.wait_for(compacted_bytes=size)
    assert a.counters()["memory_bytes"] >= REGION + size
    b.thaw()
    receive.wait()
    mapping.check(5, length=size)
    mapping.free()
    mapper.query("status")
    await_memory_below(a, size + SLACK)
    reader.receive(a, "x", seed=5, into=into)
