"""What the local protocol offers beyond release 0.1.0, through a client that speaks it itself."""

import pytest
from harness import KIB, MIB, eventually, fails
from harness.client import STATUSES
from harness.raw import RawClient, bytes_meta, memfd, request

TRIM = 1


def greeted(daemon, features=0):
    client = RawClient(daemon, greet=False)
    client.welcome = client.call(greeting={"version": 1, "features": features}).welcome
    return client


def holding(daemon, size, features=0):
    client = greeted(daemon, features)
    with memfd(size) as file:
        client.attach(file)
    return client


def refusal(client, size):
    with memfd(size) as file:
        client.start([file], attach={"region": 9})
    done = client.event().done
    assert STATUSES[done.code] == "RESOURCE_EXHAUSTED"
    return done


def trims_so_far(client):
    number, trims = client.start(finish={}), 0
    while (event := client.event()).id != number:
        trims += event.HasField("trim")
    return trims


def test_the_welcome_names_features_and_timeouts(local):
    daemon = local.daemon({"timeouts.receive": "7s", "timeouts.grace": "3s"})
    welcome = greeted(daemon).welcome
    assert welcome.features & TRIM
    assert (welcome.timeout_ns, welcome.grace_ns) == (7 * 10**9, 3 * 10**9)


@pytest.mark.parametrize("key", ["memory", "memory_per_user"])
def test_a_refusal_trims_only_holders_that_understand_it(local, key):
    daemon = local.daemon({f"limits.{key}": "8M"})
    holder, old = holding(daemon, 3 * MIB, TRIM), holding(daemon, 3 * MIB)
    empty, asker = greeted(daemon, TRIM), holding(daemon, MIB, TRIM)
    assert refusal(asker, 8 * MIB).count == 0, "it would not fit beside the asker's own region"
    assert trims_so_far(holder) == 0
    assert refusal(asker, 4 * MIB).count == 1
    assert [trims_so_far(each) for each in (holder, old, empty, asker)] == [1, 0, 0, 0]


def test_refusals_do_not_flood_a_holder(local):
    daemon = local.daemon({"limits.memory": "8M"})
    holder, asker = holding(daemon, 6 * MIB, TRIM), greeted(daemon)
    with memfd(4 * MIB) as file:
        for _ in range(100):
            asker.start([file], attach={"region": 1})
    assert [asker.event().done.count for _ in range(100)] == [1] * 100
    assert 1 <= trims_so_far(holder) < 100


def test_a_publication_can_die_with_its_client(daemon):
    client = holding(daemon, KIB)
    for name, dies in ((b"goes", True), (b"stays", False)):
        publish = {"meta": bytes_meta(8), "ranges": [{"region": 1, "length": 8}]}
        client.call(name=name, publish={**publish, "dies_with_client": dies})
    client.close()
    daemon.wait_for(tensors=1)
    assert [each["name"] for each in daemon.client().query("list")["tensors"]] == ["stays"]


def test_an_unknown_topic_says_what_to_upgrade(daemon):
    with fails("UNIMPLEMENTED", "upgrade the daemon"):
        RawClient(daemon).call(query={"topic": b"t" * 2000})


def test_the_shortest_timeout_is_not_the_default(daemon):
    with fails("DEADLINE_EXCEEDED"):
        RawClient(daemon).call(name=b"absent", receive={"timeout_ns": 1})


def test_a_success_that_was_never_written_uses_no_share(daemon):
    producer, reader = daemon.client(), holding(daemon, KIB)
    # Far more answers than the socket holds, and the client reads none of them.
    asks = [request(id=100 + n, query={"topic": b"status"}) for n in range(600)]
    buffer = [{"region": 1, "length": KIB}]
    reader.send(b"".join(asks) + request(id=99, name=b"x", receive={"buffer": buffer}))
    daemon.wait_for(parked_requests=1)
    before = daemon.status()["transfers"]["OK"]
    producer.publish("x", 64)
    eventually(lambda: daemon.status()["transfers"]["OK"] == before + 1)
    reader.close()
    producer.receive(daemon, "x", seed=1)
