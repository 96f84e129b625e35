"""GPU memory, on the test driver, to and from a daemon of the last release."""

import sys
from pathlib import Path

import pytest
from harness import KIB, MIB, fails
from harness.gpu import direct_daemon, staged

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu/lab"))
from gpu_client import GpuProcess, Transfer


def there_and_back(lender, old_daemon, reader, size):
    """An old client takes a loan, and publishes what it got under the same key."""
    transfer = Transfer(lender, lender.memory(size, 1))
    relay = old_daemon.client()
    buffer = relay.alloc(size)
    relay.receive(lender.daemon, "x", into=buffer, step=transfer.step)
    relay.publish("x", buffer=buffer, step=transfer.step)
    transfer.read(reader, reader.memory(size), peer=old_daemon.address)
    old_daemon.wait_for(tensors=0)


@pytest.mark.parametrize("reader_s_daemon", ["new", "old"])
def test_an_old_host_takes_a_loan_and_serves_a_gpu(daemons, new, reader_s_daemon):
    reader = GpuProcess(daemons[reader_s_daemon], build=new.build)
    there_and_back(GpuProcess(daemons["new"]), daemons["old"], reader, 5 * MIB + 1)


def test_an_old_daemon_refuses_a_loan(daemons, new):
    lender = GpuProcess(daemons["old"], build=new.build)
    with fails("UNIMPLEMENTED", "lending GPU memory"):
        Transfer(lender, lender.memory(KIB))


def test_over_rdma_a_loan_goes_directly_and_a_receive_is_staged(lab, old):
    client = GpuProcess(direct_daemon(lab))
    there_and_back(client, old.daemon(lab, on=1), client, 100 * KIB)
    assert client.daemon.counters()["gpu_direct_sent_bytes"] == 100 * KIB
    assert staged(client.daemon) == {"old_peer": 1}
