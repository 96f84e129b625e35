"""libtensord's direct path over Soft-RoCE. The test driver's memfds stand in for dma-bufs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import planted
import pytest
from gpu_client import PROGRAM, GpuProcess, Transfer
from harness import KIB, MIB, eventually, fails
from harness.cluster import PATIENT, Cluster
from harness.gpu import PROOF_BYTES, direct_daemon, direct_pair, staged
from rdma_scenes import SHORT_QUEUES, port_down, wait_for_both_rails

# The test driver exports less than 1 MiB through a mirror, and more as the memory itself.
SMALL, LARGE = 100 * KIB + 3, MIB + 5
QUOTA = 12 * MIB
A_WHILE = 0.3
AUTO = {"daemon.transport": "auto"}


@pytest.fixture(scope="module")
def ends(rdma_hosts):
    """A lender and a reader that have passed their proofs on both GPUs."""
    with contextlib.closing(Cluster(rdma_hosts, "rdma")) as cluster:
        a, b = direct_pair(cluster, {"limits.gpu_memory": QUOTA, "limits.user_share": 100})
        pair = GpuProcess(a), GpuProcess(b, "needs-flush")
        for gpu in (0, 1):
            Transfer(pair[0], pair[0].memory(8, 1, gpu=gpu)).read(
                pair[1], pair[1].memory(8, gpu=gpu)
            )
        yield pair


@contextlib.contextmanager
def directly(lender, reader, size):
    """Neither client copies anything in the block. Yields what both did, and their daemons."""
    with contextlib.ExitStack() as stack:
        counted = (lender, reader, lender.daemon, reader.daemon)
        lent, read, sent, received = (stack.enter_context(each.counting()) for each in counted)
        yield lent, read, sent, received
    assert lent["copies"] == read["copies"] == sent["gpu_fetched_bytes"] == 0
    assert sent["gpu_direct_sent_bytes"] >= size and received["gpu_direct_received_bytes"] == size


@contextlib.contextmanager
def staging(reason, *clients):
    before = [staged(client.daemon) for client in clients]
    yield
    for client, earlier in zip(clients, before):
        now = staged(client.daemon)
        assert {each for each in now if now[each] != earlier.get(each)} == {reason}


def wait_until_asked(transfer):
    """The reader has no thread, so its receive moves only while it is looked at."""
    source = transfer.lender.daemon
    eventually(lambda: not transfer.op.outcome(0) and source.counters()["parked_requests"])


def test_memory_moves_in_place_and_is_registered_once(ends):
    lender, reader = ends
    source, target = lender.memory(LARGE, 1), reader.memory(LARGE)
    for is_first in (True, False):
        with directly(*ends, LARGE) as (lent, read, sent, received):
            Transfer(lender, source).read(reader, target)
        assert lent["exports"] == read["exports"] == is_first
        assert bool(sent["registrations"]) == bool(received["registrations"]) == is_first
        assert (lent["flushes"], read["flushes"]) == (0, 1)


def test_blocks_and_groups_on_both_gpus(ends):
    lender, reader = ends
    blocks = {"length": 1001, "stride": 1024}
    sources = [
        {**lender.memory(SMALL, 1), **blocks, "indexes": [90, 3, 4, 50]},
        lender.memory(SMALL, 2, gpu=1),
        {**lender.memory(3 * MIB, 3, "mapped"), "offset": 2 * MIB - 5000, "length": 9000},
    ]
    targets = [
        {**reader.memory(SMALL, gpu=1), **blocks, "offset": 7, "indexes": [9, 80, 2, 1]},
        {**reader.memory(3 * MIB, kind="mapped"), "offset": 2 * MIB - 999, "length": SMALL},
        reader.memory(9000),
    ]
    with directly(*ends, 4004):
        Transfer(lender, sources[0]).read(reader, targets[0])
    with directly(*ends, 4004 + SMALL + 9000):
        Transfer(lender, *sources).read(reader, *targets)


def test_adapters_come_after_both_streams(ends):
    lender, reader = ends
    source, target = lender.memory(SMALL, 1), reader.memory(SMALL)
    for held, memory in ((lender, source), (reader, target)):
        with directly(*ends, SMALL):
            with held.stream_held():
                held.overwrite(memory, 7 if held is lender else 8)
                transfer = Transfer(lender, source).start(reader, target)
                assert transfer.op.outcome(A_WHILE) is None
            transfer.finish()


def test_a_failed_flush_or_a_cancel_loses_nothing(ends):
    lender, reader = ends
    target = reader.memory(SMALL)
    transfer = Transfer(lender, lender.memory(SMALL, 1))
    reader.call("control", fail="cuFlushGPUDirectRDMAWrites")
    with fails("INTERNAL", "cuFlushGPUDirectRDMAWrites"):
        transfer.read(reader, target)
    with lender.daemon.frozen():
        assert transfer.start(reader, target).op.outcome(A_WHILE) is None
        transfer.op.cancel()
    with fails("CANCELLED"):
        transfer.op.wait()
    with directly(*ends, SMALL):
        transfer.read(reader, target)


def test_freeing_a_receive_waits_until_no_adapter_can_write(ends):
    lender, reader = ends
    transfer = Transfer(lender, lender.memory(8, 1))
    transfer.step += 1000  # which never comes
    wait_until_asked(transfer.start(reader, reader.memory(SMALL)))
    with ThreadPoolExecutor() as pool, reader.daemon.frozen():
        freeing = pool.submit(transfer.op.free)
        with pytest.raises(TimeoutError):
            freeing.result(A_WHILE)
    freeing.result()


def move_from_an_address_that_came_back(lender, reader):
    target = reader.memory(LARGE)
    addresses = set()
    for seed in (1, 2):
        source = lender.memory(LARGE + 8 * KIB, seed)
        addresses.add(source["address"])
        with lender.counting() as lent:
            Transfer(lender, {**source, "length": LARGE}).read(reader, target)
        lender.call("deallocate", **source)
    assert len(addresses) == 1 and lent == {"copies": 0, "exports": 1, "flushes": 0}


def test_an_address_that_comes_back_is_exported_anew(ends):
    lender, reader = ends
    move_from_an_address_that_came_back(lender, reader)
    source = lender.memory(SMALL, 1)
    Transfer(lender, source).read(reader, reader.memory(SMALL))
    held = lender.daemon.counters()["gpu_memory_bytes"]
    lender.call("deallocate", **source)
    eventually(lambda: lender.daemon.counters()["gpu_memory_bytes"] < held)


def test_a_planted_stale_export_is_caught(ends, build):
    program = planted.build(planted.STALE_EXPORT, PROGRAM).relative_to(build)
    lender = GpuProcess(ends[0].daemon, program=program)
    with pytest.raises(AssertionError, match="the bytes differ"):
        move_from_an_address_that_came_back(lender, ends[1])
    lender.daemon.clients.pop().close()


def test_idle_exports_give_way_to_the_quota_and_the_rest_is_staged(ends):
    lender, reader = ends
    sources = [lender.memory(KIB, seed) for seed in (1, 2)]

    def inside(size):
        return {**reader.memory(size), "length": KIB}

    for size in (QUOTA - MIB, QUOTA // 2):
        with directly(*ends, KIB):
            Transfer(lender, sources[0]).read(reader, inside(size))
    # The second needs the room of that idle one, while the first is in use.
    with directly(*ends, 2 * KIB):
        Transfer(lender, *sources).read(reader, inside(QUOTA // 3), inside(QUOTA // 2))
    with staging("no_support", reader):
        Transfer(lender, sources[0]).read(reader, inside(QUOTA))
    reader.daemon.wait_for_log("limits.gpu_memory")
    # A loan that is staged after all keeps none of its exports.
    transfer = Transfer(reader, inside(KIB), inside(QUOTA))
    reader.daemon.wait_for(gpu_memory_bytes=0, timeout=5)
    transfer.read(lender, lender.memory(KIB), lender.memory(KIB))


@pytest.mark.parametrize("cause", ["managed", "export"])
def test_what_cannot_be_exported_is_staged(ends, cause):
    lender, reader = ends
    kind = "managed" if cause == "managed" else "device"
    for client in ends if cause == "export" else ():
        client.call("control", fail="cuMemGetHandleForAddressRange")
    with staging("no_support", *ends):
        Transfer(lender, lender.memory(SMALL, 1, kind)).read(
            reader, reader.memory(SMALL, kind=kind)
        )


def test_a_checksum_and_a_reader_on_the_same_host_are_staged(ends):
    lender, reader = ends
    source, target = lender.memory(SMALL, 1), reader.memory(SMALL)
    with staging("checksum", *ends):
        Transfer(lender, source).read(reader, target, checksum=True)
    with staging("checksum", reader):
        Transfer(lender, source, checksum=True).read(reader, target)
    with staging("same_host", lender):
        Transfer(lender, source).read(lender, lender.memory(SMALL))


def test_a_lender_that_is_killed_fails_its_reader_and_leaves_no_export(ends):
    daemon, reader = ends[0].daemon, ends[1]
    before = daemon.counters()["gpu_memory_bytes"]
    lender = GpuProcess(daemon)
    source = lender.memory(LARGE, 1)
    lender.call("hold")
    transfer = Transfer(lender, source).start(reader, reader.memory(LARGE))
    wait_until_asked(transfer)
    lender.kill()
    with fails("ABORTED", "lent from GPU memory"):
        transfer.op.wait()
    daemon.wait_for(gpu_memory_bytes=before)


def test_exports_survive_an_upgrade_and_are_made_again_after_a_restart(ends):
    lender, reader = ends
    source, target = lender.memory(SMALL, 1), reader.memory(SMALL)
    Transfer(lender, source).read(reader, target)
    lender.daemon.ctl("upgrade")
    reader.daemon.kill()
    reader.daemon.start()
    with lender.counting() as lent, reader.counting() as read:
        Transfer(lender, source).read(reader, target)
    assert (lent["exports"], read["exports"]) == (0, 2)  # one is the new proof's
    assert reader.daemon.counters()["gpu_direct_received_bytes"] == SMALL


@pytest.mark.guests
def test_a_proof_that_fails_in_either_direction_is_staged_and_not_repeated(lab):
    faults = {"bad_reads": "wrong bytes", "lost_writes": "did not arrive"}
    lender, reader = (GpuProcess(direct_daemon(lab, on, fault=f)) for on, f in enumerate(faults))
    source, target = lender.memory(SMALL, 1), reader.memory(SMALL)
    for _ in range(2):
        Transfer(lender, source).read(reader, target)
    for client, phrase in zip((lender, reader), faults.values()):
        assert staged(client.daemon) == {"failed_proof": 2}
        client.daemon.wait_for(gpu_memory_bytes=PROOF_BYTES)
        client.daemon.wait_for_log(phrase)


@pytest.mark.parametrize("setting", ["yes", "required"])
def test_a_link_over_tcp_is_staged_unless_that_is_refused(lab, setting):
    near = GpuProcess(direct_daemon(lab, 0, {**AUTO, "gpu.direct": setting}))
    far = GpuProcess(lab.daemon({**PATIENT, "daemon.transport": "tcp"}, 1))
    for lender, reader in ((near, far), (far, near)):
        transfer = Transfer(lender, lender.memory(SMALL, 1))
        if setting == "yes":
            with staging("tcp", near):
                transfer.read(reader, reader.memory(SMALL))
            continue
        with fails("FAILED_PRECONDITION", "gpu.direct = required", "over TCP"):
            transfer.read(reader, reader.memory(SMALL))
        assert transfer.loan.released(0) is None


@pytest.mark.guests
def test_a_transfer_whose_only_proven_rail_fails_in_its_middle_is_staged(lab):
    a, b = direct_pair(lab, SHORT_QUEUES, fault="refuse", faulty_device="rxe0")
    wait_for_both_rails(a, b)
    lender, reader = GpuProcess(a), GpuProcess(b)
    source, target = lender.memory(3 * SMALL, 1), reader.memory(3 * SMALL)
    Transfer(lender, source).read(reader, target)
    assert staged(a) == staged(b) == {}
    with contextlib.ExitStack() as faults:
        with lender.stream_held():
            transfer = Transfer(lender, source).start(reader, target)
            wait_until_asked(transfer)
            b.freeze()
            sent = a.counters()["rdma_sent_bytes"]
        eventually(lambda: 0 < a.counters()["rdma_sent_bytes"] - sent < 3 * SMALL)
        faults.enter_context(port_down(a.host))
        b.thaw()
        transfer.finish()
    assert set(staged(a)) == set(staged(b)) == {"no_rail"}
