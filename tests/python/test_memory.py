"""Shared memory follows what is in use, and is never reused under a forked child."""

import numpy as np
import pytest
from support import PATIENCE, eventually

MIB = 1 << 20


@pytest.fixture
def small_daemon(start_daemon):
    with start_daemon(**{"limits.memory": "96M"}) as daemon:
        yield daemon


def held_by_daemon(td):
    return td.status()["limits"]["memory"]["used"]


def test_jobs_that_have_ended_hold_little_more_than_they_left(small_daemon):
    weights, summary = np.ones(32 * MIB, "u1"), np.ones(MIB, "u1")
    for job in range(4):
        with small_daemon.connect() as td:
            td.decline(td.publish("weights", weights, job))
            eventually(lambda: td.memory().used_bytes == 0)
            td.publish("summary", summary, job, keep=True)
    with small_daemon.connect() as td:
        eventually(lambda: held_by_daemon(td) <= 4 * 2 * MIB + 8 * MIB)


def test_early_receives_do_not_reserve_the_last_size(a, small_daemon):
    with small_daemon.connect(framework="numpy") as td:
        td.receive(a.publish("kv", np.ones(24 * MIB, "u1")))
        coming = [td.receive_async(a.address, "kv", step) for step in range(1, 17)]
        for step in range(1, 17):
            a.publish("kv", np.full(100, step, "u1"), step)
        tokens = [future.result(PATIENCE) for future in coming]
        assert [token[0] for token in tokens] == list(range(1, 17))
        td.trim()
        assert td.memory().region_bytes <= 8 * MIB


def test_an_idle_clients_memory_goes_to_one_that_needs_it(small_daemon):
    with small_daemon.connect() as idle, small_daemon.connect() as busy:
        idle.empty(64 * MIB, "uint8")
        assert idle.memory().region_bytes >= 64 * MIB
        assert len(busy.empty(64 * MIB, "uint8")) == 64 * MIB


def test_a_limit_refuses_before_the_memory_is_taken(small_daemon, script):
    job = script(
        """
        def peak():
            return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) >> 10

        td, before = tensord.connect(sys.argv[1]), peak()
        try:
            td.empty(1 << 30, "uint8")
        except tensord.ResourceExhaustedError:
            print(peak() - before)
        """,
        small_daemon.socket,
    )
    assert int(job.communicate(timeout=PATIENCE)[0]) < 64


def test_lockstep_reuses_one_region_at_each_end(a, b):
    x = np.ones(16 * MIB, "u1")
    for step in range(4):
        b.receive(a.publish("lockstep", x, step))
        eventually(lambda: not a.ls())
    assert a.memory().regions_made == b.memory().regions_made == 1


def test_what_a_forked_child_holds_is_not_reused(b, script):
    parent = script(
        """
        td = tensord.connect(sys.argv[1])

        def tensors(value):
            sizes = 100, 1 << 20
            made = [td.receive(td.publish("x", np.full(size, value, "u1"), size)) for size in sizes]
            made += td.receive(td.publish("g", {"k": np.full(5000, value, "u1")})).values()
            made.append(td.empty(3000, "uint8"))
            made[-1][...] = value
            return made

        held, (ready, go) = tensors(1), os.pipe()
        if os.fork() == 0:
            os.read(ready, 1)
            print([int(each.max()) for each in held], flush=True)
            os._exit(0)
        del held
        later = [tensors(7) for _ in range(4)]
        os.write(go, b"!")
        os.wait()
        """,
        b.socket,
    )
    assert parent.communicate(timeout=PATIENCE)[0] == "[1, 1, 1, 1]\n"
