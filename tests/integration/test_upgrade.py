"""`tensorctl upgrade`: the installed program takes over, and nobody loses anything."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import KIB, MIB, eventually, fails
from harness.scenes import parked, stalled_transfer, transfer
from operating import reload
from test_metrics import WITH_METRICS, scrape
from test_reports import Party


def upgrade(daemon):
    before = daemon.status()
    assert daemon.ctl_json("upgrade")["pause_s"] > 0
    after = daemon.status()
    daemon.assert_healthy()
    assert after["counters"]["upgrades"] == before["counters"]["upgrades"] + 1
    assert (after["boot"], after["address"]) == (before["boot"], before["address"])
    assert after["uptime_s"] > before["uptime_s"]


def test_tensors_loans_and_references_survive(cluster):
    a, b = cluster.pair()
    producer, leaver, reader = a.client(), a.client(), b.client()
    snapshot = producer.publish("snapshot", 100 * KIB, seed=1, user_data=b"mine", checksum=True)
    loan = producer.publish("loan", buffer=producer.alloc(MIB, seed=2), lend=True, readers=2)
    producer.publish("kept", shape=[4, 8], size=128, dtype="float32", seed=3, keep=True, step=-7)
    producer.publish("dead", dead=True)
    leaver.publish("orphan", 64 * KIB, seed=4)
    a.clients.remove(leaver)
    leaver.close()
    reader.receive(a, "loan", seed=2)
    taken = producer.publish("taken").reference
    reader.receive(None, reference=taken)
    a.wait_for(parked_requests=0)

    for _ in range(2):  # the second saves what the first restored
        upgrade(a)

    assert reader.receive(None, reference=snapshot.reference, seed=1).user_data == b"mine"
    assert loan.released(0) is None
    reader.receive(a, "loan", seed=2)
    assert loan.released() == "read"
    for _ in range(2):
        kept = reader.receive(a, "kept", seed=3, step=-7)
        assert (kept.dtype, kept.shape) == ("float32", [4, 8])
    assert reader.receive(a, "dead").dead
    reader.receive(a, "orphan", seed=4)
    with fails("NOT_FOUND", "already taken"):
        reader.receive(a, "taken", no_wait=True)
    producer.publish("taken", seed=5)
    with fails("NOT_FOUND"):  # a publication's number is never given again
        reader.receive(None, reference=taken)
    assert [daemon.counters()["links_lost"] for daemon in (a, b)] == [0, 0]


@pytest.mark.parametrize("upgraded", ["source", "reader's", "both at once"])
def test_waiting_receives_survive(local, upgraded):
    a, b = local.pair()
    producer, reader, neighbour = a.client(), b.client(), a.client()
    waiting = [
        parked(a, reader, "x", step=0, seed=1),
        parked(a, reader, "x", step=1, seed=2, into=reader.alloc(MIB), fail_fast=True),
        parked(a, neighbour, "x", step=2, seed=3, into=neighbour.alloc(MIB)),
    ]
    cancelled = parked(a, reader, "never")
    daemons = {"source": [a], "reader's": [b], "both at once": [a, b]}[upgraded]
    with ThreadPoolExecutor() as pool:
        list(pool.map(upgrade, daemons))
    assert cancelled.cancel().outcome() == "CANCELLED"
    for step, receive in enumerate(waiting):
        producer.publish("x", MIB, seed=step + 1, step=step)
        receive.wait()
    a.wait_for(tensors=0, parked_requests=0)


@pytest.mark.parametrize("upgraded", [0, 1], ids=["source", "reader's"])
def test_a_held_share_stays_held_and_can_be_confirmed_or_given_back(local, upgraded):
    a, b = daemons = local.pair()
    producer, reader = a.client(), b.client()
    loans = [producer.publish(name, buffer=producer.alloc(KIB, 1), lend=True) for name in "xy"]
    used, returned = (reader.receive(a, name, seed=1, confirm_later=True) for name in "xy")
    upgrade(daemons[upgraded])
    with fails("NOT_FOUND", "not confirmed"):
        a.client().receive(a, "x", no_wait=True)
    used.finish()
    returned.finish("CANCELLED")
    assert loans[0].released() == "read"
    a.client().receive(a, "y", seed=1)
    assert loans[1].released() == "read"


def test_a_mapping_still_delays_the_release(local):
    daemon = local.daemon()
    producer, reader = daemon.client(), daemon.client()
    loan = producer.publish("x", buffer=producer.alloc(MIB, seed=1), lend=True)
    mapping = reader.receive(daemon, "x", mode="map")
    upgrade(daemon)
    mapping.check(1)
    assert loan.released(0.05) is None
    mapping.free()
    reader.query("status")
    assert loan.released() == "read"


def test_failures_aborts_promises_and_call_sites_survive(local, build):
    a, b = local.pair()
    producer, reader = Party(build, a, "prefill"), Party(build, b, "decode")
    producer.fail("broken", "DATA_LOSS", "the disk is gone")
    producer.fail("run/", "ABORTED", "a rank died", prefix=True, step=3)
    producer.promise("late/", step=4)
    promised = reader.start_receive(a, "late/x", step=4)
    a.wait_for(parked_requests=1)
    upgrade(a)
    upgrade(b)

    with fails("DATA_LOSS", "the disk is gone") as failure:
        reader.receive(a, "broken")
    assert producer.frame in failure.value.report and reader.frame in failure.value.report
    with fails("ABORTED", "a rank died"):
        reader.receive(a, "run/x", step=3)
    producer.client.kill()
    with fails("ABORTED", "prefill", "before it kept its promise") as failure:
        promised.wait()
    assert producer.frame in failure.value.report and reader.frame in failure.value.report


def test_deadlines_and_lifetimes_go_on(local):
    daemon = local.daemon()
    client = daemon.client()
    loan = client.publish("x", buffer=client.alloc(64), lend=True, ttl=1)
    receive = client.start_receive(daemon, "never", timeout=1)
    upgrade(daemon)
    assert receive.outcome() == "DEADLINE_EXCEEDED"
    assert loan.released() == "expired"


@pytest.mark.root
def test_users_keep_their_tensors_and_their_charges(local):
    daemon = local.daemon({"daemon.socket_mode": "0666", "limits.memory_per_user": 8 * MIB})
    owner, stranger = daemon.client(user=1), daemon.client(user=2)
    owner.publish("x", buffer=owner.alloc(6 * MIB, seed=1, kind="memfd"), lend=True)
    upgrade(daemon)
    with fails("PERMISSION_DENIED"):
        stranger.receive(daemon, "x", space="daemon")
    with fails("RESOURCE_EXHAUSTED", "memory_per_user"):
        owner.alloc(6 * MIB, kind="memfd")
    daemon.client(user=1).receive(daemon, "x", mode="stat")
    refused = daemon.ctl("upgrade", user=1, check=False)
    assert refused.returncode == 1 and "PERMISSION_DENIED" in refused.stderr
    assert daemon.counters()["upgrades"] == 1


def test_the_process_keeps_its_ports_signals_and_drain_and_leaks_nothing(local):
    daemon = local.daemon(WITH_METRICS)
    client = daemon.client()
    client.publish("x", seed=1)
    daemon.ctl("drain", "--timeout", "0.01", check=False)
    daemon.wait_for(clients=2)
    before = daemon.descriptors()
    for _ in range(3):
        upgrade(daemon)
    eventually(lambda: daemon.descriptors() <= before)
    samples = scrape(daemon)
    assert (samples["upgrades_total"], samples["publishes_total"], samples["draining"]) == (3, 1, 1)
    assert "reloaded" in reload(daemon, "[limits]\nclients = 50\n")
    local.daemon().client().receive(daemon, "x", seed=1)
    client.kill()
    daemon.wait_for(clients=1, regions=0, tensors=0)


def test_a_private_daemon_still_ends_with_its_job(host):
    parent = host.scratch()
    argv = [
        host.program("tensord"),
        "--private",
        f"{parent}/job",
        "-s",
        "daemon.listen=127.0.0.1:0",
    ]
    daemon = host.spawn(argv, env={"HOME": "/proc/none"})
    daemon.wait_for(lambda: b"ready" in daemon.stderr, "the ready line")
    host.tensorctl("--socket", f"{parent}/job/socket", "upgrade")
    daemon.close_stdin()
    assert daemon.finish().returncode == 0
    assert host.listdir(parent) == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("echo '[limits]\nmemroy = 1G' >{config}", "memroy"),
        ("chmod 666 {key}", "chmod 600"),
        ("rm {program}", "No such file"),
        ("rm {program}; printf '#!/bin/sh\necho no room >&2; exit 1' >{program}", "no room"),
        ("rm {program}; printf '#!/bin/sh\nkill -SEGV $$' >{program}", "signal 11"),
        ("rm {program}; printf '#!/bin/sh\nexit 0' >{program}", "did not say"),
    ],
    ids=["settings", "key", "missing", "refuses", "crashes", "is no daemon"],
)
def test_the_old_program_carries_on_if_the_new_one_cannot(local, host, build, damage, cause):
    installed = host.scratch()
    host.run(
        ["ln", "-s", *(build / name for name in ("tensord", "tensorctl", "driver")), installed]
    )
    a, b = local.daemon(build=installed), local.daemon()
    producer, reader = a.client(), b.client()
    loan = producer.publish("x", buffer=producer.alloc(MIB, seed=1), lend=True)
    waiting = parked(a, reader, "y", seed=2, fail_fast=True)
    program = f"{installed}/tensord"
    host.run(damage.format(config=a.config_path, key=a.key_path, program=program))
    if os.path.isfile(program) and not os.path.islink(program):
        os.chmod(program, 0o755)

    refused = a.ctl("upgrade", check=False)
    assert refused.returncode == 1 and cause in refused.stderr
    assert a.counters()["upgrades"] == 0
    reader.receive(a, "x", seed=1)
    assert loan.released() == "read"

    host.run(f"ln -sf {build}/tensord {program}; : >{a.config_path}; chmod 600 {a.key_path}")
    upgrade(a)
    producer.publish("y", seed=2)
    waiting.wait()


def test_a_transfer_that_is_cut_in_the_middle_arrives_whole(local):
    a, b = local.pair()
    scene = stalled_transfer(a, b, 48 * MIB, fail_fast=True)
    upgrade(a)
    assert scene.publish.released(0) is None
    b.thaw()
    scene.receive.wait()
    assert scene.publish.released() == "read"


def test_a_client_that_is_not_reading_misses_no_event(local):
    daemon = local.daemon()
    sleeper, count = daemon.client(), 20_000  # more results than its socket holds
    receives = parked(daemon, sleeper, "x", count=count, mode="stat")
    sleeper.process.send_signal(signal.SIGSTOP)
    try:
        assert daemon.client().start_publish("x", count=count).tally(count) == {"OK": count}
        upgrade(daemon)
    finally:
        sleeper.process.send_signal(signal.SIGCONT)
    assert receives.tally(count) == {"OK": count}


def test_lent_tensors_flow_through_upgrades_with_no_failed_call_and_no_wrong_byte(cluster):
    a, b = cluster.pair()
    size, depth, steps = 2 * MIB, 3, [0]
    is_over = threading.Event()

    def flow():
        producer, reader = a.client(), b.client()
        sources, targets = ([end.alloc(size) for _ in range(depth)] for end in (producer, reader))
        while not is_over.is_set():
            moves = []
            for step, source, target in zip(range(steps[0], 1 << 30), sources, targets):
                loan = producer.publish("x", buffer=source.fill(step + 1), lend=True, step=step)
                options = {"seed": step + 1, "into": target, "step": step}
                moves.append((loan, reader.start_receive(a, "x", **options)))
            for loan, receive in moves:
                receive.wait()
                assert loan.released() == "read"
            steps[0] += depth

    with ThreadPoolExecutor() as pool:
        flowing = pool.submit(flow)
        try:
            for daemon in a, b, None:
                seen = steps[0]
                eventually(lambda seen=seen: steps[0] > seen or flowing.done())
                if daemon and not flowing.done():
                    upgrade(daemon)
        finally:
            is_over.set()
        flowing.result()
    assert [peer["transport"] for peer in b.status()["peers"]] == [cluster.transport]
    assert b.counters()[f"{cluster.transport}_received_bytes"] >= steps[0] * size
    transfer(b, a)
