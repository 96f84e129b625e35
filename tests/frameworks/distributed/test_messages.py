"""What programs expect of any backend."""

import os
import subprocess
import sys
import threading
import types
from datetime import timedelta
from importlib.metadata import EntryPoint

import pytest
import tensord
import torch
import torch.distributed as dist
from torch import nn
from torch_jobs import PATIENCE, eventually

TYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.float8_e4m3fn


def sent_bytes(host):
    with host.connect() as td:
        return td.status()["counters"]["tcp_sent_bytes"]


def pattern(rank, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).reshape(shape) + rank


def send_and_broadcast_a_mebibyte(rank):
    x = pattern(rank, 1 << 18)
    dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
    y = pattern(rank, 1 << 18)
    dist.broadcast(y, 1)
    assert torch.equal(x, pattern(0, 1 << 18)) and torch.equal(y, pattern(1, 1 << 18))


@pytest.mark.parametrize("backend, mebibytes", [("tensord", 1), ("gloo", 0)])
def test_sends_and_broadcasts_go_through_the_daemons(run_job, hosts, backend, mebibytes):
    run_job(send_and_broadcast_a_mebibyte, hosts[:2], backend=backend)
    assert [sent_bytes(host) >> 20 for host in hosts[:2]] == [mebibytes] * 2
    assert [host.log.read_text() for host in hosts] == [""] * 3


def every_kind_of_tensor(rank):
    tensors = [pattern(3, 4, 5).to(dtype) for dtype in TYPES]
    tensors += [torch.tensor(7.0), torch.ones(0, 3), pattern(1, 6, 4).t(), pattern(1, 9 << 20)]
    tensors += [pattern(2, 3).requires_grad_()]
    for tensor in tensors:
        if rank == 0:
            dist.send(tensor, 1)
        else:
            got = torch.zeros_like(tensor, requires_grad=tensor.requires_grad)
            assert dist.recv(got, 0) == 0
            torch.testing.assert_close(got, tensor, rtol=0, atol=0)


def test_every_kind_of_tensor(run_job, hosts):
    run_job(every_kind_of_tensor, hosts[:2])


def tags_and_order(rank):
    if rank == 0:
        works = [dist.isend(torch.tensor(10 * (i % 2) + i), 1, tag=i % 2) for i in range(6)]
        return [work.wait() for work in works]
    got = torch.zeros(6, dtype=torch.int64)
    for place, tag in enumerate([1, 1, 1, 0, 0, 0]):
        dist.recv(got[place], 0, tag=tag)
    return got.tolist()


def test_messages_keep_their_order_within_a_tag(run_job, hosts):
    assert run_job(tags_and_order, hosts[:2])[1] == [11, 13, 15, 0, 2, 4]


def ring_subgroup_and_reduction(rank):
    got = torch.zeros(3)
    sends = dist.P2POp(dist.isend, pattern(rank, 3), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([sends, dist.P2POp(dist.irecv, got, (rank - 1) % 3)]):
        work.wait()
        assert work.is_completed()
    outer, objects = dist.new_group([0, 2]), [{"from": rank}]
    if rank != 1:
        dist.broadcast_object_list(objects, src=2, group=outer)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    shared = dist.broadcast(torch.tensor(rank), 1, async_op=True).get_future().wait()
    return got[0].item(), objects[0]["from"], total.item(), shared[0].item()


def test_batches_subgroups_and_reductions(run_job, hosts):
    results = run_job(ring_subgroup_and_reduction, [hosts[0], hosts[0], hosts[1]])
    assert results == [(2, 2, 6, 1), (0, 1, 6, 1), (1, 2, 6, 1)]
    for host in hosts[:2]:
        with host.connect() as td:
            assert {row["name"].rpartition("/")[2] for row in td.ls()} == {"end"}


def from_any_rank(rank):
    if rank:
        return [dist.send(torch.tensor([rank, i]), 0) for i in range(3)]
    got = torch.zeros(6, 2, dtype=torch.int64)
    early = [dist.irecv(got[i]) for i in range(3)]
    sources = [work.wait() and work._source_rank() for work in early]
    sources += [dist.recv(got[i]) for i in range(3, 6)]
    assert sources == got[:, 0].tolist()
    with pytest.raises(dist.DistBackendError, match="from any rank: all others have left"):
        dist.recv(got[0].clone())
    return sorted(got.tolist())


def test_receives_from_any_rank_take_each_message_once(run_job, hosts):
    assert run_job(from_any_rank, hosts)[0] == [[r, i] for r in (1, 2) for i in range(3)]


def waits_for_its_reader(rank):
    if rank == 0:
        work = dist.isend(torch.ones(1), 1)
        assert not work.is_completed()
    dist.barrier()
    work.wait(timedelta(seconds=PATIENCE)) if rank == 0 else dist.recv(torch.ones(1), 0)
    with pytest.raises(ValueError, match="a group of 2 has no rank 2"):
        dist.group.WORLD.send([torch.ones(1)], 2, 0)


def test_a_send_is_complete_only_once_it_is_received(run_job, hosts):
    run_job(waits_for_its_reader, hosts[:2])


def gradients(seed, rows, wrap=lambda model: model):
    torch.manual_seed(seed)
    model = wrap(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    model(pattern(0, 4, 3)[rows] / 10).mean().backward()
    return [each.grad for each in model.parameters()]


def data_parallel(rank):
    return gradients(rank, slice(2 * rank, 2 * rank + 2), nn.parallel.DistributedDataParallel)


def test_ddp_starts_from_the_first_ranks_weights(run_job, hosts):
    for got in run_job(data_parallel, hosts[:2]):
        torch.testing.assert_close(got, gradients(0, slice(None)))


def one_group_among_gloos(rank):
    group, x = dist.new_group(backend="tensord"), pattern(rank, 1 << 18)
    dist.broadcast(x, 0, group)
    return dist.get_backend(group), x[0].item()


def test_one_group_of_a_job_can_use_it(run_job, hosts):
    assert run_job(one_group_among_gloos, hosts[:2], backend="gloo") == [("tensord", 0)] * 2
    assert sent_bytes(hosts[0]) >> 20 == 1


def start_without_the_daemon(rank):
    with pytest.raises(tensord.UnavailableError, match=os.environ["TENSORD_SOCKET"]):
        dist.new_group(backend="tensord")


def test_a_daemon_that_was_asked_for_is_not_replaced(run_job, hosts):
    hosts[0].stop()
    run_job(start_without_the_daemon, hosts[:1], backend="gloo")


def across_machines(rank, log):
    """Stands in for a machine with another name and no daemon, but listens only on loopback."""
    from tensord.distributed import _daemon

    def no_daemon(**_):
        raise tensord.UnavailableError()

    def start(listen):
        log.write_text(listen)
        return tensord.private_daemon()

    del os.environ["TENSORD_SOCKET"]
    _daemon.connect, _daemon.private_daemon = no_daemon, start
    os.uname = lambda: types.SimpleNamespace(nodename=f"node{rank}")
    with pytest.raises(tensord.FailedPreconditionError, match="only on node0's loopback"):
        dist.new_group(backend="tensord")


def test_a_job_on_several_machines_asks_for_every_address(run_job, hosts, tmp_path):
    run_job(across_machines, hosts[:2], tmp_path / "listen", backend="gloo")
    assert (tmp_path / "listen").read_text() == "0.0.0.0:0"


def come_and_go(rank):
    for _ in range(100):
        group = dist.new_group()
        dist.all_gather_object([None] * 3, rank, group)
        dist.destroy_process_group(group)
    eventually(lambda: threading.active_count() == 2)  # this one, and the default group's


@pytest.mark.slow
def test_groups_come_and_go_without_deadlock_or_leftover_threads(run_job, hosts):
    run_job(come_and_go, hosts)


def from_the_entry_point(rank):
    del dist.Backend._plugins["TENSORD"]
    EntryPoint("tensord", "tensord.distributed:register", "torch.distributed.backends").load()()
    group = dist.new_group(backend="tensord")
    return dist.get_backend(group), group._get_backend(torch.device("cpu")).supports_coalescing


def test_the_entry_point_registers_the_backend(run_job, hosts):
    assert run_job(from_the_entry_point, hosts[:1], backend="gloo") == [("tensord", False)]


def test_importing_tensord_imports_no_framework():
    source = "import sys, tensord; assert not {'torch', 'ray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)
