"""The exchange between daemons: what each transfer costs, and every kind of tensor."""

import math

import pytest
from harness import KIB, MIB, fails, pattern
from harness.scenes import await_parking, parked

MESSAGES = ("tensor_requests_sent", "meta_data_updates_sent", "re_requests_sent", "content_writes")
DTYPES_BY_BITS = {
    4: "int4_packed uint4_packed float4_e2m1fn",
    6: "float6_e2m3fn float6_e3m2fn",
    8: "bool int8 uint8 qint8 quint8 int4 uint4 float8_e5m2 float8_e4m3fn float8_e4m3fnuz "
    "float8_e4m3b11fnuz float8_e5m2fnuz float8_e3m4 float8_e4m3 float8_e8m0fnu",
    16: "float16 bfloat16 int16 uint16 qint16 quint16",
    32: "float32 int32 uint32 qint32 complex32",
    64: "float64 int64 uint64 complex64",
    128: "complex128",
}


def messages_for(pair, reader, name, **options):
    """How many requests, updates, repeated requests and writes one receive takes."""
    with pair[0].counting() as sent, pair[1].counting() as asked:
        reader.receive(pair[0], name, **options)
    return tuple(sent[counter] + asked[counter] for counter in MESSAGES)


def test_a_repeated_name_costs_one_request_and_one_write(pair, name):
    producer, reader = pair[0].client(), pair[1].client()
    producer.start_publish(name, 1000, count=4).tally(4)
    assert messages_for(pair, reader, name, seed=1) == (1, 1, 1, 1)
    assert messages_for(pair, reader, name, seed=2, step=1) == (1, 0, 0, 1)
    assert messages_for(pair, pair[1].client(), name, seed=3, step=2) == (1, 0, 0, 1)
    assert messages_for(pair, reader, name, seed=4, step=3, into=reader.alloc(1000)) == (1, 0, 0, 1)


@pytest.mark.parametrize("change", [{"shape": [50, 100]}, {"dtype": "float32", "shape": [1250]}])
def test_a_change_of_shape_or_dtype_costs_one_more_round_trip_once(pair, name, change):
    producer, reader = pair[0].client(), pair[1].client()
    producer.publish(name, shape=[1250])
    reader.receive(pair[0], name)
    producer.start_publish(name, 5000, step=1, count=2, **change).tally(2)
    assert messages_for(pair, reader, name, seed=1, step=1) == (1, 1, 1, 1)
    assert messages_for(pair, reader, name, seed=2, step=2) == (1, 0, 0, 1)


def test_a_new_dtype_of_the_same_size_is_not_taken_for_the_cached_one(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    kinds = [("float32", [4, 4]), ("int32", [4, 4]), ("int32", [2, 8]), ("float64", [8])]
    for step, (dtype, shape) in enumerate(kinds):
        producer.publish(name, 64, seed=step, step=step, dtype=dtype, shape=shape)
        got = reader.receive(ends[0], name, seed=step, step=step)
        assert (got.dtype, got.shape) == (dtype, shape)


def test_a_failure_costs_one_error_status(pair, name):
    pair[0].client().fail(name, "OUT_OF_RANGE", "no such row")
    with pair[0].counting() as sent, fails("OUT_OF_RANGE", "no such row"):
        pair[1].client().receive(pair[0], name)
    assert (sent["error_statuses_sent"], sent["content_writes"]) == (1, 0)


def test_the_metadata_cache_is_bounded(cluster):
    pair = cluster.pair({"limits.metadata_cache": 4})
    producer, reader = pair[0].client(), pair[1].client()
    for number in range(12):
        producer.publish(f"n{number}", 100, keep=True)
        reader.receive(pair[0], f"n{number}")
    newcomer = pair[1].client()
    assert messages_for(pair, newcomer, "n11", seed=1) == (1, 0, 0, 1)
    assert messages_for(pair, newcomer, "n0", seed=1) == (1, 1, 1, 1)


def test_steps_of_one_name_fly_with_different_shapes_from_several_peers(pair, name):
    sources = {daemon: daemon.client() for daemon in pair}
    reader = pair[1].client()
    plan = [
        (source, step, [1 + (step * 7 + number) % 5, 3**step % 1000])
        for number, source in enumerate(sources)
        for step in range(12)
    ]
    ops = [reader.start_receive(s, name, seed=math.prod(dims), step=step) for s, step, dims in plan]
    for source in sources:
        source.wait_for(parked_requests=12)
    for source, step, shape in reversed(plan):
        sources[source].publish(name, shape=shape, seed=math.prod(shape), step=step)
    assert [op.wait().shape for op in ops] == [shape for *_, shape in plan]


def test_an_early_request_waits_for_its_own_step(ends, name):
    producer = ends[0].client()
    op = parked(ends[0], ends[1].client(), name, seed=5, step=5)
    producer.publish(name, seed=4, step=4)
    producer.publish(name + "x", seed=6, step=5)
    assert op.outcome(0) is None
    producer.publish(name, seed=5, step=5)
    op.wait()


def test_dead_and_live_steps_alternate(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    buffer = reader.alloc(64)
    for step, dead in enumerate([True, False, True, True, False, False]):
        producer.publish(name, seed=step, step=step, dead=dead)
        got = reader.receive(ends[0], name, step=step, into=buffer.fill(99))
        assert (got.dead, got.received) == (dead, 0 if dead else 64)
        buffer.check(99 if dead else step)


def test_every_form_of_shape_arrives(ends, name):
    shapes = [[], [0], [3, 0, 5], [1], [2] * 6, [2] * 7, [65533], [65534], [1, 1, 1, 65534]]
    shapes += [[1] * 32, [2] * 10 + [1] * 22, [0, 4294967293], [0, 4294967294], [1 << 40, 0]]
    producer, reader = ends[0].client(), ends[1].client()
    for step, shape in enumerate(shape for shape in shapes for _ in ("new", "cached")):
        size = 4 * math.prod(shape)
        producer.publish(name, size, seed=step, step=step, dtype="float32", shape=shape)
        got = reader.receive(ends[0], name, seed=step, step=step)
        assert (got.shape, got.size, got.dead) == (shape, size, False)
    with fails("INVALID_ARGUMENT", "32"):
        producer.publish(name, shape=[1] * 33, step=-1)


def test_every_element_type_arrives(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    kinds = [(dtype, bits) for bits, names in DTYPES_BY_BITS.items() for dtype in names.split()]
    for step, (dtype, bits) in enumerate(kinds):
        producer.publish(name, 3 * bits, seed=step, step=step, dtype=dtype, shape=[3, 8])
        got = reader.receive(ends[0], name, seed=step, step=step)
        assert (got.dtype, got.shape, got.size) == (dtype, [3, 8], 3 * bits)


def test_string_tensors_of_one_shape_differ_in_length(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    for step, strings in enumerate([(b"a", b""), (b"longer", b"\0\xff"), (b"", b"")]):
        content = bytes(map(len, strings)) + b"".join(strings)
        tensor_proto = b"\x08\x07\x12\x04\x12\x02\x08\x02\x22" + bytes([len(content)]) + content
        producer.publish(name, data=tensor_proto, dtype="string", shape=[2], step=step)
        got = reader.receive(ends[0], name, step=step)
        assert (got.dtype, got.shape, got.read()) == ("string", [2], tensor_proto)


def test_names_and_steps_reach_their_limits(ends):
    producer, reader = ends[0].client(), ends[1].client()
    keys = [("x", -(1 << 63)), ("x", (1 << 63) - 1), ("é" * 256, 0), ("a b/\n\"'%s😀", -1)]
    for seed, (name, step) in enumerate(keys):
        producer.publish(name, seed=seed, step=step)
    for seed, (name, step) in enumerate(keys):
        assert reader.receive(ends[0], name, seed=seed, step=step).step == step
    for name in ("", "x" * 513):
        with fails("INVALID_ARGUMENT", "name"):
            producer.publish(name)
        with fails("INVALID_ARGUMENT", "name"):
            reader.receive(ends[0], name)


@pytest.mark.parametrize("asked_by", ["publisher", "reader"])
def test_a_checksum_passes_the_right_bytes(ends, name, asked_by):
    producer, reader = ends[0].client(), ends[1].client()
    for step, size in enumerate([0, 1, 5000, 5000, MIB + 1]):
        producer.publish(name, size, seed=step, step=step, checksum=asked_by == "publisher")
        reader.receive(ends[0], name, seed=step, step=step, checksum=asked_by == "reader")


def test_a_checksum_catches_lent_memory_that_changed(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    lent = producer.alloc(100 * KIB, seed=1)
    producer.publish(name, buffer=lent, lend=True, checksum=True)
    lent.fill(2)
    with fails("DATA_LOSS", "checksum"):
        reader.receive(ends[0], name)
    lent.fill(1)
    reader.receive(ends[0], name, seed=1)


def test_user_data_travels_with_each_step(ends, name):
    producer, reader = ends[0].client(), ends[1].client()
    for step, user_data in enumerate([b"", b"\0one", pattern(1, 4096), b"", b"two"]):
        producer.publish(name, step=step, user_data=user_data)
        assert reader.receive(ends[0], name, seed=1, step=step).user_data == user_data
    with fails("INVALID_ARGUMENT", "4096"):
        producer.publish(name, user_data=bytes(4097))


def test_ten_thousand_requests_fly_both_ways_through_the_smallest_queues(cluster):
    count, size = 10_000, 24
    pair = cluster.pair({"rdma.queue_depth": 16})
    readers, producers = ([daemon.client() for daemon in pair] for _ in range(2))
    asked = [
        reader.start_receive(source, "x", count=count, timeout=600)
        for reader, source in zip(readers, reversed(pair))
    ]
    for op, source in zip(asked, reversed(pair)):
        await_parking(source, op, count, timeout=300)
    published = [producer.start_publish("x", size, count=count) for producer in producers]
    assert [op.tally(count, 600) for op in published] == [{"OK": count}] * 2
    assert [op.tally(count, 600, seed=1, size=size) for op in asked] == [{"OK": count}] * 2
    for daemon in pair:
        daemon.wait_for(parked_requests=0, receives=0, tensors=0, links_made=1, links_lost=0)


def test_the_steady_state_has_no_copy_and_no_registration(cluster):
    size, steps = MIB, 4
    a, b = cluster.pair({"tcp.encrypt": False})
    producer, reader = a.client(), b.client()
    lent, buffer = producer.alloc(size), reader.alloc(size)

    def move(step):
        op = producer.publish("x", buffer=lent.fill(step), lend=True, step=step)
        reader.receive(a, "x", seed=step, step=step, into=buffer)
        assert op.released() == "read"

    move(0)
    with a.counting() as sent, b.counting() as received:
        for step in range(1, 1 + steps):
            move(step)
    assert sent[f"{cluster.transport}_sent_bytes"] == size * steps
    assert received[f"{cluster.transport}_received_bytes"] == size * steps
    for growth in (sent, received):
        assert (growth["copied_bytes"], growth["registrations"], growth["regions"]) == (0, 0, 0)


@pytest.mark.parametrize(
    "transport", ["tcp", pytest.param("rdma", marks=[pytest.mark.lab, pytest.mark.long])]
)
@pytest.mark.no_tsan
def test_a_tensor_above_4_gib_arrives_whole(cluster):
    size = (4 << 30) + 4099
    a, b = cluster.pair({"tcp.encrypt": False})
    producer, reader = a.client(), b.client()
    # The same 16 MiB over and over, then a tail: the source needs no 4 GiB of its own.
    block, tail = producer.alloc(16 * MIB, seed=1), producer.alloc(4099, seed=2)
    pieces = [block.range(0, block.size, count=256, stride=0), tail.range(0, tail.size)]
    producer.publish("x", size, ranges=pieces, lend=True)
    got = reader.start_receive(a, "x", timeout=3000).wait(3100)
    assert (got.shape, got.received) == ([size], size)
    for repeat in (0, 1, 127, 128, 254, 255):
        got.check(1, offset=repeat * block.size, length=block.size)
    got.check(2, offset=4 << 30)
