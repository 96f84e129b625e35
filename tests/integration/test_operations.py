"""Every operation, on one host and on each transport."""

import pytest
from harness import KIB, MIB, eventually, fails, pattern
from harness.scenes import UNTOUCHED, parked


@pytest.fixture
def source(ends):
    return ends[0]


@pytest.fixture
def producer(ends):
    return ends[0].client()


@pytest.fixture
def reader(ends):
    return ends[1].client()


def assert_absent(reader, source, name, **key):
    with fails("NOT_FOUND"):
        reader.receive(source, name, no_wait=True, **key)


def test_a_tensor_stays_for_its_number_of_readers(source, producer, reader):
    for readers in (None, 3):
        producer.publish("x", readers=readers)
        for _ in range(readers or 1):
            reader.receive(source, "x", seed=1)
        assert_absent(reader, source, "x")
        source.wait_for(tensors=0)


def test_a_kept_tensor_stays_until_it_is_dropped(source, producer, reader):
    producer.publish("x", keep=True)
    for _ in range(3):
        reader.receive(source, "x", seed=1)
    assert producer.remove("x") == 1
    assert_absent(reader, source, "x")
    with fails("NOT_FOUND"):
        producer.remove("x")


def test_readers_beyond_the_count_wait_for_the_next_publish(source, producer, reader):
    ops = [parked(source, reader, "x") for _ in range(3)]
    producer.publish("x", seed=1, readers=2)
    for op in ops[:2]:
        op.wait().check(1)
    assert ops[2].outcome(0) is None
    producer.publish("x", seed=2)
    ops[2].wait().check(2)


def test_a_publish_sends_nothing_and_outlives_its_publisher(source, producer, reader):
    with source.counting() as growth:
        producer.publish("x", MIB, seed=3)
    assert (growth["publishes"], growth["content_writes"]) == (1, 0)
    producer.close()
    reader.receive(source, "x", seed=3)


def test_a_key_that_is_there_is_not_replaced(source, producer, reader):
    producer.publish("x", seed=1)
    with fails("ALREADY_EXISTS", '"x"'):
        producer.publish("x", seed=2)
    reader.receive(source, "x", seed=1)


def test_publishing_over_a_claimed_key_waits_for_the_reader(source, producer, reader):
    producer.publish("x", seed=1)
    held = reader.receive(source, "x", seed=1, confirm_later=True)
    again = producer.start_publish("x", seed=2)
    source.wait_for(tensors=2)
    assert again.outcome(0) is None
    held.finish()
    again.wait()
    reader.receive(source, "x", seed=2)


def test_namespaces_keep_equal_names_apart(source, producer, reader):
    spaces = [None, *(f"{producer.welcome.user}/{job}" for job in ("a", "b"))]
    for seed, space in enumerate(spaces):
        producer.publish("x", seed=seed, space=space)
    for seed, space in enumerate(spaces):
        reader.receive(source, "x", seed=seed, space=space)


@pytest.mark.parametrize("kind", ["private", "shared"])
def test_a_copy_may_be_changed_at_once(source, producer, reader, kind):
    buffer = producer.alloc(300 * KIB, seed=1, kind=kind)
    publish = producer.start_publish("x", buffer=buffer)
    buffer.fill(2)
    publish.wait()
    reader.receive(source, "x", seed=1)


def test_a_release_says_why(source, producer, reader):
    lent = producer.alloc(1000, seed=1)
    endings = {
        "read": lambda: reader.receive(source, "x", seed=1),
        "declined": lambda: reader.receive(source, "x", mode="decline"),
        "expired": lambda: reader.receive(source, "x", mode="renew", ttl=0.01),
        "dropped": lambda: producer.remove("x"),
    }
    for reason, end in endings.items():
        publish = producer.publish("x", buffer=lent, lend=True)
        assert publish.released(0) is None
        end()
        assert publish.released() == reason


def test_a_release_waits_for_the_last_reader(source, producer, reader):
    publish = producer.publish("x", buffer=producer.alloc(1000, seed=1), lend=True, readers=2)
    reader.receive(source, "x", seed=1)
    source.wait_for(parked_requests=0)
    assert publish.released(0) is None
    assert reader.receive(source, "x", mode="decline").received == 0
    assert publish.released() == "read"


@pytest.mark.parametrize("kind", ["private", "shared", "memfd"])
def test_a_receive_fills_the_start_of_the_callers_buffer(source, producer, reader, kind):
    buffer = reader.alloc(5000, seed=UNTOUCHED, kind=kind)
    producer.publish("x", 4001, seed=2)
    reader.receive(source, "x", seed=2, into=buffer)
    buffer.check(UNTOUCHED, offset=4001, origin=4001)


def test_a_buffer_that_does_not_fit_fails_and_leaves_the_tensor(source, producer, reader):
    producer.publish("x", 400, dtype="float32", shape=[10, 10])
    small, enough = reader.alloc(399, seed=UNTOUCHED), reader.alloc(400, seed=UNTOUCHED)
    with fails("INVALID_ARGUMENT", "float32[10,10]"):
        reader.receive(source, "x", into=small)
    for dtype, shape in (("int32", [10, 10]), ("float32", [100])):
        with fails("INVALID_ARGUMENT", "float32[10,10]"):
            reader.receive(source, "x", into=enough, dtype=dtype, shape=shape)
    small.check(UNTOUCHED)
    reader.receive(source, "x", seed=1, into=enough, dtype="float32", shape=[10, 10])


def test_stat_and_peek_consume_nothing(source, producer, reader):
    producer.publish("x", 24, dtype="float16", shape=[3, 4], user_data=b"note")
    seen = reader.receive(source, "x", mode="stat")
    assert (seen.dtype, seen.shape, seen.user_data) == ("float16", [3, 4], b"note")
    assert seen.received == 0
    reader.receive(source, "x", seed=1, mode="peek")
    reader.receive(source, "x", seed=1, no_wait=True)


def test_a_tensor_expires_unless_it_is_renewed(source, producer, reader):
    renewal = parked(source, reader, "renewed", mode="renew", ttl=600)
    producer.publish("renewed", ttl=0.2)
    producer.publish("left", ttl=0.3)
    renewal.wait()
    source.wait_for(tensors=1)
    with fails("NOT_FOUND", "expired"):
        reader.receive(source, "left", no_wait=True)
    reader.receive(source, "renewed", seed=1)


def test_everything_has_a_default_lifetime(local):
    daemon = local.daemon({"timeouts.ttl": "50ms", "timeouts.history": "50ms"})
    client = daemon.client()
    client.publish("tensor")
    client.fail("failure")
    client.fail("abort/", prefix=True)
    daemon.wait_for(tensors=0)

    def is_forgotten():
        with fails("NOT_FOUND", "never published"):
            client.receive(daemon, "tensor", no_wait=True)
        return True

    eventually(is_forgotten)


def test_a_failure_answers_present_and_future_readers(source, producer, reader):
    early = [parked(source, reader, "x", step=3) for _ in range(2)]
    producer.fail("x", "RESOURCE_EXHAUSTED", "out of memory in attention", step=3)
    for op in [*early, reader.start_receive(source, "x", step=3)]:
        with fails("RESOURCE_EXHAUSTED", "out of memory in attention") as failure:
            op.wait()
        assert "operations.c" in failure.value.report
    assert_absent(reader, source, "x", step=4)


def test_an_abort_fails_one_step_under_a_prefix_and_frees_it(source, producer, reader):
    freed = producer.publish("job/a", buffer=producer.alloc(64), lend=True, step=1)
    producer.publish("job/a", step=2)
    producer.publish("other", step=1)
    early = parked(source, reader, "job/b", step=1)
    producer.fail("job/", "ABORTED", "rolled back", prefix=True, step=1)
    assert freed.released() == "dropped"
    for op in (early, reader.start_receive(source, "job/a", step=1)):
        with fails("ABORTED", "rolled back"):
            op.wait()
    reader.receive(source, "job/a", seed=1, step=2)
    reader.receive(source, "other", seed=1, step=1)


def test_a_clear_forgets_every_step_under_a_prefix(source, producer, reader):
    producer.start_publish("job/a", count=3).tally(3)
    producer.fail("job/b")
    producer.fail("job/", prefix=True, step=9)
    producer.publish("jobless")
    assert producer.remove("job/", prefix=True) == 5
    for name, step in (("job/a", 1), ("job/b", 0), ("job/c", 9)):
        assert_absent(reader, source, name, step=step)
        producer.publish(name, seed=2, step=step)
        reader.receive(source, name, seed=2, step=step)
    reader.receive(source, "jobless", seed=1)


def test_a_promise_is_kept_or_broken(source, producer, reader):
    kept, broken = (producer.promise("job/", step=step) for step in (1, 2))
    first, second = (parked(source, reader, "job/x", seed=1, step=step) for step in (1, 2))
    producer.publish("job/x", step=1)
    kept.finish()
    first.wait()
    broken.finish("INTERNAL", "the loss is NaN")
    with fails("INTERNAL", "the loss is NaN"):
        second.wait()
    assert_absent(reader, source, "job/y", step=1)


def test_list_shows_each_key_under_a_prefix_once(daemon):
    client = daemon.client()
    client.start_publish("in/x", count=2500).tally(2500)
    client.publish("out")
    keys, page = [], {"next": None}
    while not keys or page.get("next"):
        page = client.query("list", page["next"], name="in/")
        keys += [(tensor["name"], tensor["step"]) for tensor in page["tensors"]]
    assert keys == [("in/x", step) for step in range(2500)]
    assert client.remove("in/x", all_steps=True) == 2500


def test_a_cancel_ends_only_its_own_receive(source, producer, reader):
    cancelled, other = (parked(source, reader, "x", seed=1) for _ in range(2))
    with fails("CANCELLED"):
        cancelled.cancel().wait()
    source.wait_for(parked_requests=1)
    producer.publish("x")
    other.wait()


def test_a_reference_names_one_publication(source, producer, reader):
    reference = producer.publish("x", seed=1, step=7).reference
    assert reader.receive(None, seed=1, reference=reference).step == 7
    with fails("NOT_FOUND", "stale"):
        reader.receive(None, reference=reference)
    producer.publish("x", seed=2, step=7)
    with fails("NOT_FOUND", "stale"):
        reader.receive(None, reference=reference)
    reader.receive(source, "x", seed=2, step=7)


def test_the_newest_step_and_the_last_steps(source, producer, reader):
    for step in (1, 2, 3, 5):
        producer.publish("x", seed=step, step=step, keep=True, keep_last=2)
    assert reader.receive(source, "x", seed=5, step=2, newest=True).step == 5
    reader.receive(source, "x", seed=3, step=3)
    assert_absent(reader, source, "x", step=2)
    source.wait_for(parked_requests=0)
    later = parked(source, reader, "x", seed=9, step=6, newest=True)
    producer.publish("x", seed=9, step=9)
    assert later.wait().step == 9


def test_ranges_gather_select_and_scatter(source, producer, reader):
    block = 1000
    memory, blocks = pattern(1, 10 * block), [7, 0, 3]
    lent = producer.alloc(len(memory), seed=1)
    pieces = [
        lent.range(0, block, stride=block, indexes=blocks),
        lent.range(5, 3, count=4, stride=9),
    ]
    whole = b"".join(memory[i * block : (i + 1) * block] for i in blocks)
    whole += b"".join(memory[5 + 9 * i : 8 + 9 * i] for i in range(4))
    producer.publish("x", len(whole), ranges=pieces, lend=True, readers=3)
    assert reader.receive(source, "x").read() == whole

    selection = [{"offset": 990, "length": 20, "count": 3, "stride": block}]
    selected = [whole[990 + i * block :][:20] for i in range(3)]
    assert reader.receive(source, "x", selection=selection).read() == b"".join(selected)
    with fails("OUT_OF_RANGE"):
        reader.receive(source, "x", selection=[{"offset": len(whole) - 1, "length": 2}])

    buffer, expected = reader.alloc(300, seed=UNTOUCHED), bytearray(pattern(UNTOUCHED, 300))
    places = [5, 1, 2]
    targets = [buffer.range(0, 20, stride=50, indexes=places)]
    reader.receive(source, "x", selection=selection, ranges=targets)
    for place, piece in zip(places, selected):
        expected[50 * place : 50 * place + 20] = piece
    assert buffer.read() == expected
    assert_absent(reader, source, "x")


def test_a_destination_that_overlaps_itself_is_refused(daemon):
    client = daemon.client()
    client.publish("x", 60, seed=1)
    buffer = client.alloc(2000)
    with fails("INVALID_ARGUMENT", "index 9 twice"):
        client.receive(daemon, "x", ranges=[buffer.range(7, 20, stride=20, indexes=[9, 73, 9])])
    with fails("INVALID_ARGUMENT", "overlap", "stride of 19"):
        client.receive(daemon, "x", ranges=[buffer.range(0, 20, count=3, stride=19)])
    client.receive(daemon, "x", ranges=[buffer.range(7, 20, stride=20, indexes=[9, 73, 10])])
    assert buffer.read()[7 + 73 * 20 :][:20] == pattern(1, 60)[20:40]


def test_a_mapping_delays_the_release_even_past_a_drop(daemon):
    producer, reader = daemon.client(), daemon.client()
    publish = producer.publish("x", buffer=producer.alloc(MIB, seed=1), lend=True)
    with daemon.counting() as growth:
        mapped = reader.receive(daemon, "x", mode="map")
    mapped.check(1, length=MIB)
    assert growth["copied_bytes"] == 0
    producer.remove("x")
    assert publish.released(0.05) is None
    mapped.free()
    assert publish.released() == "dropped"


def test_only_the_same_host_maps(pair):
    pair[0].client().publish("x")
    with fails("INVALID_ARGUMENT|FAILED_PRECONDITION|PERMISSION_DENIED", "host"):
        pair[1].client().receive(pair[0], "x", mode="map")
