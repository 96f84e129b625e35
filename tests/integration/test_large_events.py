"""An event that ends many operations takes effect at once, although its work goes in slices.

Requests that are sent in one write are handled one after another, ahead of nearly all that work.
"""

import pytest
from harness.client import STATUSES
from harness.raw import RawClient, bytes_meta, request
from harness.scenes import parked, transfer

MANY = 20_000
EMPTY = {"meta": bytes_meta(0), "keep": True}
LOOK = {"mode": "MODE_STAT", "no_wait": True}


def answers(daemon, *requests):
    """Their Dones, each with its place among the answers."""
    client = RawClient(daemon)
    client.send(b"".join(request(id=n, **fields) for n, fields in enumerate(requests, 1)))
    done = {}
    while len(done) < len(requests):
        if (event := client.event()).HasField("done"):
            done[event.id] = (STATUSES[event.done.code], event.done, len(done))
    return zip(*(done[n] for n in sorted(done)))


@pytest.fixture
def full(local):
    daemon = local.daemon()
    assert daemon.client().start_publish("w", 8, count=MANY, keep=True).tally(MANY)["OK"] == MANY
    return daemon


def test_a_clear_hides_all_at_once_and_spares_what_follows(full):
    statuses, dones, places = answers(
        full,
        {"remove": {"scope": "PREFIX"}},
        {"name": b"w", "step": MANY - 1, "receive": LOOK},
        {"name": b"w", "step": MANY - 2, "publish": EMPTY},
        {"name": b"w", "receive": {**LOOK, "newest": True}},
        {"query": {"topic": b"list", "argument": b"%d:w" % (MANY - 5)}},
    )
    assert statuses == ("OK", "NOT_FOUND", "OK", "OK", "OK")
    assert dones[0].count == MANY and dones[3].step == MANY - 2
    assert dones[4].json.count(b'"step"') == 1
    assert places[2] < places[0], "the publish did not wait for the clear's work"
    full.wait_for(tensors=1)


def test_the_newest_step_is_found_behind_many_that_are_being_cleared(full):
    statuses, dones, _ = answers(
        full,
        {"remove": {"scope": "PREFIX"}},
        {"name": b"w", "step": 3, "publish": EMPTY},
        {"name": b"w", "receive": {**LOOK, "newest": True}},
    )
    assert statuses == ("OK",) * 3 and dones[2].step == 3


def test_keep_last_evicts_many_steps_at_once(full):
    statuses, _, _ = answers(
        full,
        {"name": b"w", "step": MANY, "publish": {**EMPTY, "keep_last": 3}},
        {"name": b"w", "step": MANY - 2, "receive": LOOK},
        {"name": b"w", "step": MANY - 3, "receive": LOOK},
    )
    assert statuses == ("OK", "OK", "NOT_FOUND")
    full.wait_for(tensors=3)


def test_many_removals_in_a_row_each_get_their_answer(full):
    statuses, dones, _ = answers(full, *[{"remove": {"scope": "PREFIX"}}] * 100)
    assert set(statuses) == {"OK"} and sum(done.count for done in dones) == MANY


def waiting_readers(daemon, names):
    reader = RawClient(daemon)
    asks = [
        request(id=n, name=name, receive={"mode": "MODE_STAT"}) for n, name in enumerate(names, 1)
    ]
    reader.send(b"".join(asks))
    daemon.wait_for(parked_requests=len(names))
    return lambda: {STATUSES[reader.event().done.code] for _ in names}


def test_an_abort_reaches_every_reader_although_a_clear_follows_it(local):
    daemon = local.daemon()
    outcomes = waiting_readers(daemon, [b"w/%04d" % n for n in range(3000)])
    answers(
        daemon,
        {"name": b"w/", "fail": {"code": STATUSES.index("ABORTED"), "abort": True}},
        {"name": b"w/", "remove": {"scope": "PREFIX"}},
        {"name": b"w/2999", "publish": EMPTY},
    )
    assert outcomes() == {"ABORTED"}


def test_every_waiting_reader_gets_a_step_that_is_evicted_at_once(local):
    daemon = local.daemon()
    outcomes = waiting_readers(daemon, [b"w"] * 3000)
    answers(
        daemon, *[{"name": b"w", "step": n, "publish": {**EMPTY, "keep_last": 1}} for n in (0, 1)]
    )
    assert outcomes() == {"OK"}


def test_a_killed_reader_of_many_tensors_uses_no_share(local):
    a, b = local.pair()
    reader, producer = b.client(), a.client()
    parked(a, reader, "x", count=MANY)
    reader.kill()
    producer.publish("x", step=MANY - 1)
    b.wait_for(receives=0)
    a.wait_for(parked_requests=0)
    b.client().receive(a, "x", step=MANY - 1, seed=1)


def test_long_answers_and_the_longest_turn(local):
    daemon = local.daemon()
    waiting_readers(daemon, [b"%d" % n for n in range(1500)])
    waits = daemon.client().query("waits")
    assert [len(waits["receives"]), len(waits["parked"]), waits["omitted"]] == [1000, 1000, 1000]
    for _ in range(150):
        RawClient(daemon)
    transfer(daemon, daemon)
    status = daemon.status()
    assert [each["process"] for each in status["clients"]].count("raw") == 151
    assert 0 < status["longest_turn_s"] <= daemon.cpu_seconds()
