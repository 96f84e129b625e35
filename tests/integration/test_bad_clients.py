"""Clients that break the local protocol. Each spoils nothing but its own requests."""

import contextlib
import fcntl
import os
import random
import struct

import pytest
from harness import KIB, MIB, eventually, fails
from harness.raw import RawClient, bytes_meta, framed, memfd, request
from harness.scenes import EndlessCopier, parked, transfer

SIZE = 64 * KIB
TOP = (1 << 64) - 1
REFUSED = "INVALID_ARGUMENT|OUT_OF_RANGE|NOT_FOUND|ALREADY_EXISTS|UNIMPLEMENTED|RESOURCE_EXHAUSTED"
WHOLE = [{"region": 1, "length": SIZE}]


@pytest.fixture
def target(daemon):
    """A daemon that afterwards must still serve a request from before, and hold nothing more."""
    honest = daemon.client()
    waiting = parked(daemon, honest, "bystander", seed=1)
    yield daemon
    honest.publish("bystander")
    waiting.wait()
    honest.remove("", prefix=True)
    daemon.close_clients()
    daemon.wait_for(clients=1, regions=0, memory_bytes=0, receives=0, tensors=0)


@pytest.fixture
def raw(target):
    client = RawClient(target)
    with memfd(SIZE) as file:
        client.attach(file)
    return client


def test_only_a_sealed_writable_memfd_is_a_region(raw, target, tmp_path):
    (tmp_path / "file").write_bytes(bytes(SIZE))
    pipe = os.pipe()
    with memfd(SIZE) as sealed:
        read_only = open(f"/proc/self/fd/{sealed.fileno()}", "rb")
    files = [memfd(SIZE, 0), memfd(SIZE, fcntl.F_SEAL_GROW), memfd(0), memfd(1 << 50), read_only]
    files += [memfd(SIZE, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE), open(tmp_path / "file", "r+b")]
    for file in [*files, open(pipe[0], "rb"), open(pipe[1], "wb")]:
        with file, fails(REFUSED + "|PERMISSION_DENIED"):
            raw.attach(file, region=2)
    for attach in ({"region": 0}, {"region": 1}, {"region": 2, "kind": 9}):
        with memfd(SIZE) as file, fails(REFUSED):
            raw.call([file], attach=attach)
    assert target.counters()["regions"] == 1


@pytest.mark.parametrize("use", ["publish", "buffer"])
def test_ranges_outside_their_region_are_refused(raw, use):
    for piece in [
        {"region": 2, "length": 8},
        {"region": 0, "length": 8},
        {"offset": SIZE - 7, "length": 8},
        {"offset": TOP - 3, "length": 8},
        {"length": 4, "count": 2, "stride": SIZE},
        {"length": 4, "count": 2, "stride": TOP, "offset": 1},
        {"length": 2, "count": 4, "stride": 1 << 63},
        {"length": 8, "stride": 1 << 33, "indexes": [1 << 31]},
        {"length": 8, "count": (1 << 61) + 1},
        {"length": TOP, "offset": 9},
    ]:
        ranges = [{"region": 1, **piece}]
        operation = {"receive": {"buffer": ranges, "timeout_ns": 1}}
        if use == "publish":
            operation = {"publish": {"meta": bytes_meta(8), "ranges": ranges}}
        with fails(REFUSED):
            raw.call(name=b"x", **operation)


def test_sizes_that_disagree_with_shapes_are_refused(raw):
    for meta in [
        None,
        bytes_meta(SIZE - 1),
        {"dtype": 4, "dims": [SIZE + 1], "bytes": SIZE},
        {"dtype": 1, "dims": [SIZE], "bytes": SIZE},
        {"dtype": 4, "dims": [(1 << 48) + 1, SIZE], "bytes": SIZE},
        {"dtype": 4, "dims": [1] * 32 + [SIZE], "bytes": SIZE},
        {"dtype": 0, "dims": [SIZE], "bytes": SIZE},
        {"dtype": 101, "dims": [SIZE], "bytes": SIZE},
        {**bytes_meta(SIZE), "dead": True},
    ]:
        with fails(REFUSED):
            raw.call(name=b"x", publish={"meta": meta, "ranges": WHOLE})


def test_bad_names_and_values_are_refused(raw):
    publish = {"meta": bytes_meta(SIZE), "ranges": WHOLE}
    requests = [{"name": name, "publish": publish} for name in (b"", b"\xff", b"a\0b", b"n" * 513)]
    for fields in requests + [
        {"name": b"x", "space": b"s" * 256, "publish": publish},
        {"name": b"x", "publish": {**publish, "user_data": bytes(4097)}},
        {"name": b"x", "receive": {"mode": 99}},
        {"name": b"x", "receive": {"peer": b"127.0.0.1:99999"}},
        {"name": b"x", "fail": {"code": 0}},
        {"name": b"x", "fail": {"code": 17}},
        {"name": b"x", "remove": {"scope": 7}},
        {"query": {"topic": b"nonsense"}},
        {"detach": {"region": 9}},
        {"add_table": {"table": 1, "archive": b"not a zip"}},
    ]:
        with fails(REFUSED + "|DATA_LOSS"):
            raw.call(**fields)


def test_the_longest_durations_do_not_wrap_into_the_past(raw, target):
    raw.call(name=b"x", publish={"meta": bytes_meta(SIZE), "ranges": WHOLE, "ttl_ns": TOP})
    raw.start(name=b"y", receive={"buffer": WHOLE, "timeout_ns": TOP})
    transfer(target, target)
    target.wait_for(tensors=1, receives=2)


def test_too_many_pieces_are_refused(raw):
    pieces = [{"region": 1, "length": 1, "count": 1 << 40}]
    with fails("INVALID_ARGUMENT", "at most 16777216 pieces"):
        raw.call(name=b"x", publish={"meta": bytes_meta(1 << 40), "ranges": pieces})


def test_an_endless_copy_can_be_cancelled(target):
    hog = EndlessCopier(target)
    copy = hog.start_copy(checksum=True)
    transfer(target, target)
    assert hog.cancel(copy) == "CANCELLED"


@pytest.mark.parametrize(
    "data",
    [
        struct.pack("<I", (16 << 20) + 1),
        struct.pack("<I", 0xFFFFFFFF),
        framed(b"\xff" * 20),
        b"GET / HTTP/1.1\r\n\r\n",
    ],
    ids=["too-long", "longest", "junk", "http"],
)
def test_a_broken_frame_ends_the_connection(target, data):
    for greet in (False, True):
        client = RawClient(target, greet)
        client.send(data)
        client.await_hang_up()


def test_the_greeting_comes_first_and_once(target):
    for greet, fields in [
        (False, {"query": {"topic": b"status"}}),
        (False, {"greeting": {"version": 0}}),
        (True, {"greeting": {"version": 1}}),
        (True, {"attach": {"region": 1}}),
        (True, {}),
    ]:
        with fails(REFUSED + "|FAILED_PRECONDITION|HUNG_UP"):
            RawClient(target, greet).call(**fields)


def test_half_a_frame_and_silence_stall_nobody(target):
    whole = request(id=7, query={"topic": b"status"})
    clients = [RawClient(target) for _ in range(3)]
    for client, cut in zip(clients, (2, 4, 9)):
        client.send(whole[:cut])
    RawClient(target).send(struct.pack("<I", 16 << 20))
    RawClient(target, greet=False)
    transfer(target, target)
    for client, cut in zip(clients, (2, 4, 9)):
        client.send(whole[cut:])
        assert client.event().done.json


def test_a_flood_that_is_never_read_is_held_back(target):
    before = target.counters()["bookkeeping_bytes"]
    client = RawClient(target)
    client.socket.settimeout(0.5)
    burst = b"".join(request(id=9 + n, name=b"x" * 500, remove={}) for n in range(1000))
    with pytest.raises((TimeoutError, ConnectionError)):
        for _ in range(1000):
            client.send(burst)
    transfer(target, target)
    assert target.counters()["bookkeeping_bytes"] < before + 64 * MIB


def test_a_flood_of_descriptors_is_not_kept(local):
    daemon = local.daemon({"limits.descriptors": 64})
    before = daemon.descriptors()
    client = RawClient(daemon)
    with memfd(SIZE) as file, fails("RESOURCE_EXHAUSTED|HUNG_UP"):
        for _ in range(10):
            client.call([file] * 200, query={"topic": b"status"})
    transfer(daemon, daemon)
    client.close()
    eventually(lambda: daemon.descriptors() <= before)


def test_mappings_that_are_never_read_starve_nobody_of_descriptors(local):
    daemon = local.daemon({"limits.descriptors": 16})
    honest = daemon.client()
    honest.publish("x", keep=True)
    client = RawClient(daemon)
    for _ in range(200):
        client.start(name=b"x", receive={"mode": 5})
    honest.receive(daemon, "x", mode="map").check(1, length=64)
    assert daemon.descriptors() < 100


def test_damaged_requests_harm_nobody(target):
    choose = random.Random(4)
    samples = [
        request(id=5, name=b"x", publish={"meta": bytes_meta(SIZE), "ranges": WHOLE, "ttl_ns": 9}),
        request(id=6, name=b"x", receive={"buffer": WHOLE, "mode": 1}),
        request(id=6, offer={"buffer": WHOLE}),
        request(id=7, finish={"target": 6, "code": 3}),
        request(id=8, detach={"region": 1}),
    ]
    for _ in range(40):
        client = RawClient(target)
        with memfd(SIZE) as file:
            client.attach(file)
        frames = [bytearray(frame) for frame in choose.choices(samples, k=8)]
        for frame in frames[1::2]:
            frame[choose.randrange(4, len(frame))] ^= 1 << choose.randrange(3)
        with contextlib.suppress(ConnectionError):
            client.send(b"".join(frames))
        client.close()


def test_holes_punched_in_a_region_spoil_only_its_own_tensors(pair):
    a, b = pair
    vandal, reader = a.client(), b.client()
    lent, buffer = vandal.alloc(MIB, seed=1, kind="memfd"), reader.alloc(MIB, kind="memfd")
    vandal.publish("x", buffer=lent, lend=True, keep=True, checksum=True)
    reader.receive(a, "x", seed=1, into=buffer)
    for punched in (lent, buffer):
        op = reader.start_receive(a, "x", into=buffer)
        punched.punch()
        assert op.outcome() in ("OK", "DATA_LOSS")
        transfer(a, b, size=MIB)
