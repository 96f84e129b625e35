"""A load gives what PyTorch's FileSystemReader gives, from this host and from another."""

import pytest
import tensord
import torch
import torch.distributed.checkpoint as dcp
from tensord.checkpoint import Reader, Writer
from torch.distributed.tensor import Shard, distribute_tensor
from training import mesh

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def numbers(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


def kinds():
    types = torch.bfloat16, torch.int8, torch.bool, torch.complex64, torch.float8_e4m3fn
    saved = {str(dtype): numbers(3, 2).to(dtype) for dtype in types}
    saved |= {"scalar": torch.tensor(3), "empty": numbers(0, 2), "turned": numbers(3, 4).t()}
    saved |= {"slice": numbers(5, 5)[1:4, ::2], "ключ/@0": numbers(2).requires_grad_()}
    return saved, lambda: {key: torch.zeros_like(value) for key, value in saved.items()}


def casts():
    saved = {"a": numbers(4), "b": numbers(4), "c": numbers(4).long()}
    types = torch.bfloat16, torch.int32, torch.float64
    return saved, lambda: {key: torch.zeros(4, dtype=dtype) for key, dtype in zip(saved, types)}


def ties():
    def tied():
        flat = torch.zeros(10)
        return {"in": flat[:4], "out": flat[:4], "rest": flat[4:]}

    return dict.fromkeys(["in", "out"], numbers(4)) | {"rest": numbers(6)}, tied


def several_batches():
    saved = {str(i): numbers(9 << 20) + i for i in range(4)}
    return saved, lambda: {key: torch.zeros(9 << 20) for key in "013"}


@pytest.mark.parametrize("reader", [0, 1], ids=["same host", "other host"])
@pytest.mark.parametrize(
    "case", [kinds, casts, ties, pytest.param(several_batches, marks=pytest.mark.slow)]
)
def test_tensors(hosts, tmp_path, case, reader):
    saved, destinations = case()
    got, expected = destinations(), destinations()
    dcp.save(saved, checkpoint_id=tmp_path / "files")
    dcp.load(expected, checkpoint_id=tmp_path / "files")
    dcp.save(saved, storage_writer=Writer(hosts[0].connect(), "ck", 1))
    dcp.load(got, storage_reader=Reader(hosts[reader].connect(), [hosts[0].address], "ck", 1))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert all(each.float().all() for each in got.values() if not each.is_complex())


@pytest.mark.parametrize("reader", [0, 1], ids=["same host", "other host"])
def test_plain_values(hosts, reader):
    saved = {"epoch": 3, "data": {"files": ["a", "b"], "seed": None, "betas": (0.9, 0.99)}}
    got = {"epoch": 0, "data": {"files": [], "seed": 1, "betas": ()}}
    dcp.save(saved, storage_writer=Writer(hosts[0].connect(framework="numpy"), "ck"))
    td = hosts[reader].connect(framework="numpy")
    dcp.load(got, storage_reader=Reader(td, hosts[0].address, "ck"))
    assert got == saved


def load_columns(rank, source):
    state = {"w": distribute_tensor(torch.zeros(1024, 1024), mesh(), [Shard(1)])}
    dcp.load(state, storage_reader=Reader(tensord.connect(), [source], "ck"))
    assert torch.equal(state["w"].to_local(), numbers(1024, 1024).chunk(2, 1)[rank])


def test_a_rank_moves_only_its_part(run_job, hosts):
    with hosts[0].connect() as td:
        dcp.save({"w": numbers(1024, 1024)}, storage_writer=Writer(td, "ck"))
        run_job(load_columns, hosts[1:], hosts[0].address, backend="gloo")
        assert td.status()["counters"]["tcp_sent_bytes"] >> 20 == 4
