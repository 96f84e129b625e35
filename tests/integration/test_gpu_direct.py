"""The direct path, and the ways round it. A memfd stands in for each dma-buf."""

import contextlib
import os

import pytest
from harness import KIB, MIB, eventually, fails
from harness.gpu import GPU, GpuClient, checksum, direct_daemon, direct_pair, piece, staged, whole
from harness.raw import RawClient, memfd
from rdma_scenes import SHORT_QUEUES, port_down, wait_for_both_rails
from test_upgrade import upgrade

DIRECT = {"gpu.direct": "yes"}
AUTO = {"daemon.transport": "auto"}


class Ends:
    """A lender at `a` and a reader at `b`, each with a dma-buf. The reader also has a memfd."""

    def __init__(self, a, b, size=300 * KIB, proved=True):
        self.a, self.b, self.step = a, b, 0
        self.lender, self.reader = GpuClient(a), GpuClient(b)
        self.source = self.lender.attach(self.lender.memory(size, seed=1), GPU)
        self.target = self.reader.attach(self.reader.memory(size), GPU)
        self.stage = self.reader.attach(self.reader.memory(size))
        for client in (self.lender, self.reader) if proved else ():
            assert all(client.prove())

    def lend(self, **fields):
        self.step += 1
        fields = {"ranges": [whole(self.source)], **fields}
        return self.lender.lend("x", self.source, self.step, **fields)

    def start(self, into, **fields):
        return self.reader.start_receive(self.a, "x", into, step=self.step, **fields)

    def finish(self, receive, into):
        self.reader.result(receive, [self.lender])
        assert checksum(into) == checksum(self.source)
        self.reader.remote("write", into.fd, "00" * 64)

    def move(self, into):
        self.lend()
        self.finish(self.start(into), into)

    def stage_after(self, receive, phrase, **fields):
        """That receive must ask to be staged, and must have left the share and no complaint."""
        done = self.reader.answer(receive, [self.lender]).done
        assert done.wants_staging and done.code and not done.report, done
        assert phrase in done.message.decode()
        self.finish(self.start(self.stage, **fields), self.stage)
        for daemon in (self.a, self.b):
            assert {k for k, count in daemon.status()["transfers"].items() if count} <= {"OK"}
            assert "transfer failed" not in daemon.log


def gpu_check(daemon):
    with daemon.probe() as client:
        (check,) = (each for each in client.query("doctor")["checks"] if each.get("gpu") == GPU)
    return check


def test_a_dma_buf_needs_the_setting(daemon):
    client = GpuClient(daemon)
    assert client.welcome.gpu_direct == 0
    with fails("FAILED_PRECONDITION", "gpu.direct"):
        client.attach(client.memory(KIB), GPU)


def test_dma_bufs_are_checked_never_mapped_and_end_with_their_owner(local):
    daemon = local.daemon({**DIRECT, "limits.gpu_memory": "10M", "limits.user_share": 100})
    client = GpuClient(daemon)
    assert client.welcome.gpu_direct == 1
    memory = client.attach(client.memory(8 * MIB), GPU.upper())
    assert "memfd:raw" not in daemon.proc("maps")
    daemon.wait_for(gpu_memory_bytes=8 * MIB, memory_bytes=0)
    with fails("RESOURCE_EXHAUSTED", "limits.gpu_memory"):
        client.attach(client.memory(3 * MIB), GPU)
    with fails("INVALID_ARGUMENT", "PCI address"):
        client.attach(client.memory(KIB), "../../../17:00.0")
    with open(os.devnull) as file, fails("INVALID_ARGUMENT", "not a dma-buf"):
        RawClient(daemon).call([file], attach={"region": 1, "kind": 1, "gpu": GPU.encode()})
    with memfd(2 * MIB) as file, fails("INVALID_ARGUMENT", "needs a dma-buf"):
        other = RawClient(daemon)
        other.attach(file)
        other.call(prove={"region": 1})
    with fails("FAILED_PRECONDITION", "no RDMA port"):
        client.prove()
    assert "no RDMA port" in gpu_check(daemon)["detail"]
    with fails("INVALID_ARGUMENT", "no loan of GPU memory"):
        client.lend("x", memory, ranges=[whole(memory)], is_on_gpu=False)

    client.lend("x", memory, ranges=[whole(memory)], keep=True)
    buffer = client.attach(client.memory(memory.size))
    receive = client.start_receive(daemon, "x", buffer)
    client.supply(client.next_fetch(), ranges=[{"region": memory.region, "length": MIB}])
    with fails("INTERNAL", "supplied GPU memory"):
        client.result(receive)
    client.close()
    daemon.wait_for(gpu_memory_bytes=0, tensors=0)


@pytest.mark.parametrize(("reason", "phrase"), [("same_host", "this host"), ("tcp", "over TCP")])
def test_without_rdma_both_ends_are_staged_even_after_an_upgrade(local, reason, phrase):
    a, b = local.pair(DIRECT) if reason == "tcp" else (local.daemon(DIRECT),) * 2
    ends = Ends(a, b, proved=False)
    ends.lend()
    upgrade(a)
    ends.stage_after(ends.start(ends.target), phrase, checksum=True)
    assert staged(a) == staged(b) == {reason: 1 + (a is b)}
    a.wait_for_log(f"staged through host memory \\({reason}")


def test_required_turns_staging_into_errors(local):
    ends = Ends(*local.pair({"gpu.direct": "required"}), proved=False)
    with fails("FAILED_PRECONDITION", "gpu.direct = required"):
        ends.lend(ranges=[])
    ends.lend()
    for into, host in ((ends.target, "node2"), (ends.stage, "node1")):
        receive = ends.start(into)
        with fails("FAILED_PRECONDITION", f"{host} has gpu.direct = required", "over TCP"):
            ends.reader.result(receive)
        assert not ends.reader.answer(receive).done.wants_staging
    assert ends.lender.asked == [] and staged(ends.a) == staged(ends.b) == {}


def test_rdma_moves_gpu_memory_directly_and_stages_the_rest(lab):
    a, b = direct_pair(lab, {"rdma.max_registration": "128K"})
    ends = Ends(a, b, 2 * MIB + 5, proved=False)
    size = ends.source.size
    assert gpu_check(a)["path"] == "unproven"
    ends.lend()
    ends.stage_after(ends.start(ends.target), "passed the GPU's proof")
    assert staged(a) == staged(b) == {"no_rail": 1}

    for client in (ends.lender, ends.reader):
        assert all(client.prove())
    ends.lender.asked.clear()
    ends.move(ends.target)
    with a.counting() as sent, b.counting() as received:
        ends.lend(gpu_is_busy=True)
        ends.finish(ends.start(ends.target), ends.target)
    assert [len(selection) for selection in ends.lender.asked] == [0]
    assert sent["gpu_direct_sent_bytes"] == received["gpu_direct_received_bytes"] == size
    assert sent["registrations"] == received["registrations"] == sent["copied_bytes"] == 0
    assert gpu_check(a)["path"] == "direct"

    # Pieces that would go inline, from and to a mixture of memories.
    header = ends.lender.attach(ends.lender.memory(8, seed=2))
    ends.lend(ranges=[whole(header), {**whole(ends.source), "offset": 8, "length": size - 8}])
    into = [{**whole(ends.stage), "length": 8}, {**whole(ends.target), "length": 64}]
    chosen = piece(100, 16, stride=50, count=4)
    ends.reader.result(ends.start(into, selection=[piece(0, 8), chosen]))
    assert checksum(ends.stage, [piece(0, 8)]) == checksum(header)
    assert checksum(ends.target, [piece(0, 64)]) == checksum(ends.source, [chosen])

    ends.lend()
    ends.stage_after(ends.start(ends.target, checksum=True), "checksum", checksum=True)
    for step in (100, 101):  # the second time, the content follows at once
        ends.step = step
        a.client().publish("x", data=bytes(100), step=step, checksum=True)
        assert ends.reader.answer(ends.start(ends.target)).done.wants_staging
        ends.reader.result(ends.start(ends.stage))
    assert (staged(a)["checksum"], staged(b)["checksum"]) == (1, 3)

    upgrade(a)
    with a.counting() as sent:
        ends.move(ends.target)
    assert sent["gpu_direct_sent_bytes"] == size
    ends.lender.close()
    a.wait_for(gpu_memory_bytes=0)


@pytest.mark.guests
def test_a_faulty_adapter_fails_its_proof_or_its_registration(lab):
    a = direct_daemon(lab, 0, fault="bad_reads")
    with fails("DATA_LOSS", "rxe1:1", "wrong bytes"):
        GpuClient(a).prove()
    assert (gpu_check(a)["ok"], gpu_check(a)["path"]) == (False, "staged")

    b = direct_daemon(lab, 1, fault="lost_writes", faulty_device="rxe1")
    client = GpuClient(b)
    assert client.prove() == [True, False]
    client.start(gpu_note={"reason": 1, "gpu": GPU.encode(), "text": b"slot 2 is wrong"})
    eventually(lambda: "staged; a proof failed" in gpu_check(b)["detail"])

    ends = Ends(*direct_pair(lab, fault="no_room"), 2 * MIB + 5)
    ends.lend()
    ends.stage_after(ends.start(ends.target), "cannot register")
    assert staged(ends.a) == staged(ends.b) == {"registration": 1}


@pytest.mark.guests
def test_a_transfer_that_loses_its_only_proven_rail_is_staged(lab):
    a, b = direct_pair(lab, SHORT_QUEUES, fault="refuse", faulty_device="rxe0")
    wait_for_both_rails(a, b)
    ends = Ends(a, b)
    ends.move(ends.target)
    ends.move(ends.stage)
    assert "rxe0:1: cannot register a dma-buf" in a.log
    ends.step += 1
    receives = [ends.start(into) for into in (ends.target, ends.stage)]
    a.wait_for(parked_requests=2)
    with contextlib.ExitStack() as faults:
        with b.frozen(), a.counting() as growth:
            ends.step -= 1
            ends.lend(readers=2)
            faults.enter_context(port_down(a.host))
        assert 0 < growth["rdma_sent_bytes"] < ends.source.size
        ends.finish(receives[1], ends.stage)
        ends.stage_after(receives[0], "passed the GPU's proof")
    assert set(staged(a)) == set(staged(b)) == {"no_rail"}


def test_content_that_takes_the_tcp_path_never_reaches_a_dma_buf(lab):
    limited = {"wrapper": ["prlimit", f"--memlock={2 * MIB}"], "user": 65534}
    a = lab.daemon({**AUTO, "timeouts.peer": "60s"}, 0, **limited)
    b = direct_daemon(lab, 1, AUTO)
    producer, reader = GpuClient(a), GpuClient(b)
    data = producer.attach(producer.memory(3 * MIB, seed=1))
    target, stage = reader.attach(reader.memory(data.size), GPU), reader.memory(data.size)
    assert all(reader.prove())
    producer.lend("x", data, ranges=[whole(data)], is_on_gpu=False)
    done = reader.answer(reader.start_receive(a, "x", target)).done
    assert done.wants_staging and b"sends it by TCP" in done.message, done
    assert checksum(target) == checksum(stage)
    reader.receive(a, "x", reader.attach(stage))
    assert checksum(stage) == checksum(data)

    # The other way, the reader cannot register.
    reader.lend("y", stage, ranges=[whole(reader.attach(reader.memory(data.size), GPU))])
    producer.remote("write", data.fd, "00" * 64)
    producer.receive(b, "y", data, [reader])
    assert checksum(data) == checksum(stage)
    assert staged(b) == {"tcp": 2}
    assert "transfer failed" not in a.log + b.log
