"""A job across two hosts, which are network namespaces with homes and names of their own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensord

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS), str(TESTS / "integration")]

from harness.host import namespace_hosts  # noqa: E402

KEY = {"TENSORD_KEY": "5a" * 32}

# Each rank sends its number to the next.
RING = """
import os, numpy as np, tensord, torch.distributed as dist

if "SLURM_PROCID" in os.environ:
    rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", "tcp://192.0.2.1:29500", rank=rank, world_size=ranks)
else:
    dist.init_process_group("gloo")
rank = dist.get_rank()
with tensord.connect(framework="numpy") as td:
    try:
        hosts = td.addresses()
        td.publish("number", np.full(1000, rank))
        print("from", td.receive(hosts[rank - 1], "number")[-1])
    except tensord.Error as error:
        print(error)
    dist.barrier()
"""


@pytest.fixture(scope="module")
def hosts():
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with namespace_hosts(Path(os.environ["TENSORD_BUILD"]).resolve()) as both:
        yield both


def run_ring(hosts, launch):
    """`launch` gives a rank's command before the script, and its environment."""
    jobs = []
    for rank, host in enumerate(hosts):
        command, env = launch(rank)
        home = host.scratch()
        script = host.write(f"{home}/ring.py", RING)
        named = ["unshare", "--uts", "sh", "-c", f'hostname node{rank} && exec "$@"', "-"]
        env = {
            "HOME": home,
            "GLOO_SOCKET_IFNAME": "eth0",
            "PYTHONPATH": os.environ["PYTHONPATH"],
            **env,
        }
        jobs.append(
            host.spawn([*named, sys.executable, "-m", "tensord", *command, script], env=env)
        )
    results = [job.finish(180, True) for job in jobs]
    assert [each.returncode for each in results] == [0, 0], results
    return [each.stdout.splitlines()[-1] for each in results]


def under_srun(rank):
    return {"SLURM_NNODES": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": str(rank)}


def torchrun(rank):
    options = f"--nnodes 2 --node_rank {rank} --master_addr 192.0.2.1 --master_port 29400"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


@pytest.mark.conda
def test_torchrun_needs_only_the_key(hosts):
    assert run_ring(hosts, lambda rank: (torchrun(rank), KEY)) == ["from 1", "from 0"]


@pytest.mark.debian
def test_srun_needs_only_the_key(hosts):
    printed = run_ring(hosts, lambda rank: ([sys.executable], under_srun(rank) | KEY))
    assert printed == ["from 1", "from 0"]


@pytest.mark.debian
def test_without_the_key_every_rank_is_told(hosts):
    for line in run_ring(hosts, lambda rank: ([sys.executable], under_srun(rank))):
        assert "different cluster keys" in line and "TENSORD_KEY" in line


@pytest.mark.parametrize(
    ("command", "env", "expected"),
    [
        ("python train.py", {}, False),
        ("torchrun --nnodes 1 train.py", {"SLURM_NNODES": "1"}, False),
        ("torchrun --nnodes=1:1 train.py", {}, False),
        ("torchrun --nnodes=1:4 train.py", {}, True),
        ("torchrun --nnodes 2 train.py", {}, True),
        ("torchrun train.py", {"PET_NNODES": "2"}, True),
        ("python train.py", {"SLURM_NNODES": "16"}, True),
        ("python train.py", KEY, True),
    ],
)
def test_only_a_job_on_several_hosts_listens_beyond_loopback(command, env, expected):
    from tensord._commands import spans_hosts

    assert spans_hosts(command.split(), env) == expected


def test_a_mistyped_key_is_named(monkeypatch):
    monkeypatch.setenv("TENSORD_KEY", "secret")
    with pytest.raises(tensord.InvalidArgumentError, match="TENSORD_KEY") as caught:
        tensord.private_daemon()
    assert "secret" not in str(caught.value)


def test_a_store_gives_each_call_its_own_addresses(torch, a, b):
    store = torch.distributed.HashStore()
    with ThreadPoolExecutor(2) as pool:
        for clients in (a, b), (b, a):
            calls = [
                pool.submit(td.addresses, store, rank=i, ranks=2) for i, td in enumerate(clients)
            ]
            assert [call.result() for call in calls] == [[td.address for td in clients]] * 2
    with pytest.raises(tensord.InvalidArgumentError, match="rank"):
        a.addresses(store)


def test_a_daemon_that_other_hosts_cannot_reach_is_named(torch, a):
    store = torch.distributed.HashStore()
    store.set("tensord/members/1/1", '["192.0.2.2:7470", "another host", ""]')
    with pytest.raises(tensord.FailedPreconditionError, match="rank 0 listens only"):
        a.addresses(store, rank=0, ranks=2)


@pytest.mark.parametrize("flags", [[], ["--trusted-network"]])
def test_only_jobs_on_a_trusted_network_send_in_the_clear(flags):
    run = [sys.executable, "-m", "tensord", *flags]
    doctor = f'{" ".join(run)} {tensord.daemon.program("tensorctl")} doctor "$TENSORD_ADDRESS"'
    printed = subprocess.check_output([*run, "sh", "-c", doctor], env=os.environ | KEY, text=True)
    assert ("in the clear" in printed, "s of CPU" in printed) == (bool(flags), not flags)
