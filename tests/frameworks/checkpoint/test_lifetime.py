"""Which checkpoints exist, and for how long."""

import os
import signal
import time

import pytest
import tensord
import torch
import torch.distributed.checkpoint as dcp
from tensord.checkpoint import Reader, Writer
from torch_jobs import eventually, kill

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def td(new_host):
    with new_host().connect() as client:
        yield client


def save(td, step, value=None, rank=0, name="ck", planner=None, **options):
    state = {f"of rank {rank}": torch.tensor(step if value is None else value)}
    dcp.save(state, storage_writer=Writer(td, name, step, **options), planner=planner)


def load(td, hosts="local", step=None, rank=0, name="ck"):
    state = {f"of rank {rank}": torch.tensor(-1)}
    dcp.load(state, storage_reader=Reader(td, hosts, name, step))
    return state[f"of rank {rank}"].item()


def steps(td):
    return sorted({row["step"] for row in td.ls("ck/") if row["state"] == "published"})


def save_steps(rank, numbers, options):
    td = tensord.connect()
    for step in numbers:
        save(td, step, rank=rank, **options)


def test_keep_last_counts_whole_checkpoints_on_every_host(run_job, hosts):
    run_job(save_steps, [*hosts, hosts[0]], [1, 2, 3, 4], {"keep_last": 2, "replicas": 2})
    holders = dict.fromkeys(range(4), 0)
    for host in hosts:
        with host.connect() as td:
            assert steps(td) == [3, 4]
            assert [load(td, "local", step, rank=2) for step in (3, 4, None)] == [3, 4, 4]
            parts = [row["name"].split("/", 2)[2] for row in td.ls("ck/") if row["step"] == 4]
            assert parts.count("record") == 1
            for rank in holders:
                holders[rank] += f"{rank}/shard" in parts
    assert set(holders.values()) == {2}


class Breaks(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        raise OSError("the planner has broken")


def one_rank_fails(rank):
    td = tensord.connect()
    save(td, 1, rank=rank, keep_last=1, replicas=2)
    with pytest.raises(dcp.CheckpointException, match="the planner has broken"):
        save(td, 2, rank=rank, keep_last=1, replicas=2, planner=Breaks() if rank else None)


def test_a_failed_save_is_not_visible_and_evicts_nothing(run_job, hosts):
    run_job(one_rank_fails, hosts[:2])
    everywhere = [host.address for host in hosts]
    with hosts[0].connect() as td:
        assert steps(td) == [1, 2] and load(td, everywhere, rank=1) == 1
        with pytest.raises(tensord.NotFoundError, match=r"at step 2; there are steps \[1\]"):
            Reader(td, everywhere, "ck", 2)


def dies_in_the_commit(rank, order):
    from tensord.checkpoint._commit import Commit

    td, give = tensord.connect(), Commit._order
    save(td, 1, rank=rank, keep_last=1)
    Commit._order = lambda self, name, value=None: (
        os.kill(os.getpid(), signal.SIGKILL) if name == order else give(self, name, value)
    )
    save(td, 2, rank=rank, keep_last=1)


@pytest.mark.parametrize("order, survivor", [("hold", 1), ("show", 1), ("retire", 2)])
def test_a_coordinator_that_dies_leaves_a_whole_checkpoint(start_job, hosts, order, survivor):
    job = start_job(dies_in_the_commit, hosts[:2], order)
    eventually(lambda: job.ranks[0].exitcode == -signal.SIGKILL)
    for host in hosts[:2]:
        with host.connect() as td:
            assert [load(td, rank=rank) for rank in (0, 1)] == [survivor] * 2
            assert load(td, step=1) == 1


def test_a_shard_that_goes_before_the_commit_fails_the_save(td):
    class Loses(Writer):
        def finish(self, metadata, results):
            td.drop(next(row["name"] for row in td.ls("ck/") if row["step"] == 2), 2)
            super().finish(metadata, results)

    save(td, 1)
    with pytest.raises(dcp.CheckpointException, match="only 0 of 1 shards"):
        dcp.save({"x": torch.ones(1)}, storage_writer=Loses(td, "ck", 2, keep_last=1))
    assert load(td) == 1


def test_the_last_checkpoint_outlives_every_time_to_live(new_host):
    host = new_host({"timeouts.ttl": "1s"})
    with host.connect() as td:
        save(td, 1, ttl=1)
        save(td, 2, ttl=1)
        eventually(lambda: steps(td) == [2])
        time.sleep(1.5)
        assert load(td) == 2 and min(row["ttl_s"] for row in td.ls("ck/")) > 3e8


def test_a_daemon_that_limits_lifetimes_is_warned_of(new_host, caplog):
    with new_host({"timeouts.max_ttl": "1h"}).connect() as td:
        save(td, 1)
    assert "timeouts.max_ttl ends the checkpoint 'ck' in" in caplog.text


def test_after_a_rollback_the_last_save_counts(td):
    for step, value in (10, 10), (30, 30), (20, 20), (20, 21):
        save(td, step, value, keep_last=2)
    assert (steps(td), load(td), Reader(td, "local", "ck").step) == ([20, 30], 21, 20)
    assert len(td.ls("ck/")) == 4


def test_names_do_not_touch_each_other(td):
    names = "ck", "ck/1", "ck2", "c.*"
    for value, name in enumerate(names * 2):
        save(td, value, name=name, keep_last=1)
    assert [load(td, name=name) for name in names] == [4, 5, 6, 7]


def test_a_host_that_dies_after_it_was_asked_is_replaced(run_job, hosts):
    run_job(save_steps, hosts[:2], [7], {"replicas": 2})
    with hosts[2].connect() as td:
        readers = [Reader(td, [host.address for host in hosts], "ck") for _ in range(8)]
        kill(hosts[0])
        for reader in readers:  # each tries the hosts in an order of its own
            state = {f"of rank {rank}": torch.tensor(0) for rank in (0, 1)}
            dcp.load(state, storage_reader=reader)
            assert [each.item() for each in state.values()] == [7, 7]


def test_an_older_checkpoint_stands_in_for_a_damaged_one(td, caplog):
    save(td, 1)
    save(td, 2)
    td.drop(next(r["name"] for r in td.ls("ck/") if r["step"] == 2 and "shard" in r["name"]), 2)
    assert load(td) == 1 and "step 2 has lost the shard of rank 0" in caplog.text
    with pytest.raises(tensord.DataLossError):
        load(td, step=2)


def test_a_silent_host_does_not_pass_for_a_first_start(new_host):
    here, there = new_host({"timeouts.peer": "1s"}), new_host()
    with here.connect() as td:
        with pytest.raises(tensord.NotFoundError, match="no complete checkpoint 'ck'"):
            Reader(td, "local", "ck")
        kill(there)
        with pytest.raises(tensord.UnavailableError, match=there.address):
            Reader(td, ["local", there.address], "ck")


def disagrees(rank):
    td = tensord.connect()
    with pytest.raises(dcp.CheckpointException, match="rank 1 saves step 1 of 'ck', but the"):
        save(td, rank)
    save(td, 0)
    save(td, 1)
    with pytest.raises(dcp.CheckpointException, match="rank 1 found ck/.* at step 1, but the"):
        load(td, step=rank)


def test_ranks_that_disagree_on_the_step_are_refused(run_job, hosts):
    run_job(disagrees, hosts[:2])


def test_wrong_arguments_are_refused(td):
    for options in {"replicas": 0}, {"keep_last": -1}, {"ttl": 0}, {"timeout": float("nan")}:
        with pytest.raises(tensord.InvalidArgumentError, match=next(iter(options))):
            Writer(td, "ck", 1, **options)
    with pytest.raises(dcp.CheckpointException, match="replicas=2 needs that many hosts"):
        save(td, 1, replicas=2)
    with pytest.raises(tensord.InvalidArgumentError, match="checkpoint_id"):
        dcp.save({}, storage_writer=Writer(td, "ck"), checkpoint_id="/a/path")
    with pytest.raises(tensord.UnimplementedError, match="without collectives"):
        dcp.save({}, storage_writer=Writer(td, "ck"), use_collectives=False)
    assert td.ls() == []
