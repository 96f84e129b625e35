"""Errors name the other rank and its line."""

import os
import signal
import time
from datetime import timedelta

import pytest
import tensord
import torch
import torch.distributed as dist
from torch_jobs import PATIENCE, eventually, marked_line

BRIEF = timedelta(seconds=2)


def error_of(call, *arguments, **options):
    with pytest.raises(dist.DistBackendError) as caught:
        call(*arguments, **options)
    return str(caught.value)


def times_out(rank, done):
    group, x = dist.new_group([1, 2], timeout=timedelta(seconds=6)), torch.ones(2)
    if rank == 2:
        eventually(done.exists)  # stuck
    if rank != 1:
        return dist.barrier()
    works = [dist.isend(x, 2, group), dist.irecv(x.clone(), 2, group), dist.irecv(x, None, group)]
    works += [dist.broadcast(x, root, group, async_op=True) for root in (1, 2)]
    errors = [error_of(dist.irecv(x, 2).wait, BRIEF), error_of(dist.isend(x, 2).wait, BRIEF)]
    errors += [error_of(work.wait) for work in works]
    done.touch()
    dist.barrier()
    return errors


def test_a_timeout_says_where_the_other_rank_is(run_job, hosts, tmp_path, capfd):
    errors = run_job(times_out, hosts, tmp_path / "done")[1]
    receive, send, anyone = "receive from rank 2", "send to rank 2", "receive from any rank"
    for error, what in zip(
        errors, [receive, send, send, receive, anyone, send, receive], strict=True
    ):
        assert error.startswith(f"rank 1 could not {what}: ") and "timed out" in error
        assert marked_line("stuck") in error.partition("rank 2 is now at")[2]


def mismatches(rank, shape, dtype):
    if rank == 0:
        return error_of(dist.send, torch.ones(2, 3), 1)  # sends
    return error_of(dist.recv, torch.ones(shape, dtype=dtype), 0)  # receives


@pytest.mark.parametrize(
    "shape, dtype, text",
    [
        ((3, 2), torch.float32, "float32[3,2]"),
        pytest.param((2, 3), torch.int32, "int32[2,3]", marks=pytest.mark.slow),
    ],
)
def test_a_mismatch_shows_both_lines(run_job, hosts, shape, dtype, text):
    senders, error = run_job(mismatches, hosts[:2], shape, dtype)
    assert error.startswith("rank 1 could not receive from rank 0")
    assert "float32[2,3]" in error.replace(", ", ",") and text in error.replace(", ", ",")
    assert marked_line("sends") in error.partition("by rank 0")[2]
    assert marked_line("receives") in error.partition("by rank 0")[0]
    assert "could not send to rank 1: rank 1 has left the group at" in senders


def large_mismatch(rank):
    if rank == 0:
        return error_of(dist.send, torch.empty(9 << 20), 1)  # sends much
    return error_of(dist.recv, torch.empty(10 << 20), 0)


@pytest.mark.slow
def test_a_mismatch_of_large_tensors_shows_the_senders_line(run_job, hosts):
    error = run_job(large_mismatch, hosts[:2])[1]
    assert all(each in error for each in (str(9 << 20), str(10 << 20), marked_line("sends much")))


def one_fails(rank, how):
    x = torch.ones(1)
    dist.barrier()
    if rank == 0:
        if how == "raise":
            raise tensord.NotFoundError("no such layer")  # raises
        os.kill(os.getpid(), signal.SIGKILL)
    return [error_of(dist.recv, x, 0), error_of(dist.send, x, 0), error_of(dist.recv, x)]


@pytest.mark.parametrize("how", ["raise", "kill"])
def test_a_crash_fails_sends_and_receives_at_once(start_job, hosts, how):
    job = start_job(one_fails, hosts[:2], how, timeout=10 * PATIENCE)
    for error in job.result(1):
        assert "rank 0 (pid" in error
        assert (marked_line("raises") in error and "no such layer" in error) == (how == "raise")
        assert ("ABORTED" in error) == (how == "kill")


def passes_it_on(rank):
    dist.barrier()
    if rank == 0:
        raise OverflowError("the loss is too large")  # overflows
    if rank == 1:
        dist.recv(torch.ones(1), 0)  # in the middle
    return error_of(dist.recv, torch.ones(1), 1)


def test_the_last_rank_of_a_chain_sees_the_first_ones_line(start_job, hosts):
    error = start_job(passes_it_on, hosts).result(2)
    assert marked_line("in the middle") in error and marked_line("overflows") in error


def frozen(rank):
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(1)
    return error_of(dist.irecv(torch.ones(1), 0).wait, BRIEF)


@pytest.mark.slow
def test_a_stopped_rank_is_named_without_a_line(start_job, hosts):
    assert "rank 0 does not say where it is" in start_job(frozen, hosts[:2]).result(1)
