"""Jobs that save, end or die, and resume in another layout."""

import functools
import os
import pwd
import time

import pytest
import tensord
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import training
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch_jobs import PATIENCE, eventually, kill
from training import Training

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

NAMESPACE = f"{pwd.getpwuid(os.getuid()).pw_name}/team"


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def addresses(hosts):
    return [host.address for host in hosts]


def train_and_save(rank, layout):
    job = Training(layout).train_until(2)
    job.save(tensord.connect())
    return job.values()


def load(rank, layout, hosts):
    return Training(layout, seed=1).load(tensord.connect(), hosts, 2).values()


@pytest.mark.parametrize(
    "saved, savers, loaded, loaders",
    [
        (training.fsdp, 3, training.tensor_parallel, 2),
        pytest.param(
            training.fsdp_and_tensor_parallel, 4, training.fsdp, 3, marks=pytest.mark.slow
        ),
        pytest.param(
            training.whole, 2, training.fsdp_and_tensor_parallel, 4, marks=pytest.mark.slow
        ),
    ],
)
def test_another_layout_loads_after_the_writers_have_exited(
    run_job, hosts, saved, savers, loaded, loaders
):
    expected = run_job(train_and_save, (hosts[:2] * 2)[:savers], saved, backend="gloo")[0]
    for got in run_job(load, (hosts[1:] * 2)[:loaders], loaded, addresses(hosts), backend="gloo"):
        assert_same(got, expected)
    with hosts[2].connect() as td:
        assert_same(Training(seed=1).load(td, addresses(hosts)).values(), expected)
    assert [host.log.read_text() for host in hosts] == [""] * 3


def save_while_training(rank, kind):
    job, td = Training(training.fsdp).train_until(2), tensord.connect(namespace=NAMESPACE)
    expected, group = job.values(), dist.new_group(backend="gloo")
    how = functools.partial(dcp.async_save, process_group=group, async_checkpointer_type=kind)
    saving = job.save(td, how, replicas=2)
    job.train_until(5)
    saving.result(PATIENCE)
    return expected


@pytest.mark.parametrize(
    "kind",
    [
        AsyncCheckpointerType.THREAD,
        pytest.param(AsyncCheckpointerType.PROCESS, marks=pytest.mark.slow),
    ],
)
def test_async_save_keeps_the_values_of_its_call(run_job, hosts, kind):
    expected = run_job(save_while_training, hosts[:2], kind, backend="gloo")[0]
    with hosts[2].connect(namespace=NAMESPACE) as td:
        assert_same(Training(seed=1).load(td, addresses(hosts[:2])).values(), expected)


class Stalls(dcp.DefaultSavePlanner):
    def resolve_data(self, item):
        time.sleep(PATIENCE)


def train_until_killed(rank, replicas):
    job, td = Training(training.fsdp), tensord.connect()
    for step in 1, 2, 3:
        job.train_until(step).save(td, replicas=replicas, keep_last=1)
    planner = Stalls() if rank == 2 else None
    job.train_until(4).save(td, functools.partial(dcp.save, planner=planner), replicas=replicas)


def resume(rank):
    td = tensord.connect()
    job = Training(training.fsdp, seed=1).load(td, td.addresses())
    resumed_at = job.step
    job.train_until(6).save(td, replicas=2, keep_last=1)
    return resumed_at, job.values()


def kill_in_a_save(start_job, hosts, replicas, lost):
    job = start_job(train_until_killed, hosts, replicas)
    for host in hosts[:2]:
        with host.connect() as td:
            eventually(lambda: any(row["step"] == 4 for row in td.ls("ck/")))
    kill(hosts[lost])
    job.kill()
    return hosts[:lost] + hosts[lost + 1 :]


@pytest.mark.parametrize("lost", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_that_is_killed_with_a_host_resumes_on_fewer_ranks(start_job, run_job, hosts, lost):
    survivors = kill_in_a_save(start_job, hosts, 2, lost)
    expected = Training().train_until(6).values()
    for resumed_at, got in run_job(resume, survivors):
        assert resumed_at == 3
        torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-12)
    for host in survivors:  # nothing is left of step 3, or of the save that was cut short
        with host.connect() as td:
            assert {row["step"] for row in td.ls("ck/") if row["state"] == "published"} == {6}

    forgetful = Training().train_until(3)  # the control: the weights alone do not give this
    forgetful.optimizer.state.clear()
    with pytest.raises(AssertionError):
        torch.testing.assert_close(forgetful.train_until(6).values()["model"], expected["model"])


def test_without_replicas_the_same_loss_is_an_error(start_job, hosts):
    survivors = kill_in_a_save(start_job, hosts, 1, 0)
    with survivors[0].connect() as td, pytest.raises(tensord.DataLossError) as caught:
        Training().load(td, addresses(survivors))
    assert "step 3 has lost the shard of rank 0" in str(caught.value)
    assert hosts[0].address in str(caught.value)
