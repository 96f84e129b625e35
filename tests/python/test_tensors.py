"""Tensors of every kind and layout arrive exactly."""

import array
import gc
import pickle

import numpy as np
import pytest
import tensord
from support import PATIENCE, OnlyDLPack, eventually, numbers, same

LAYOUTS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "columns": lambda x: x[:, 1:3, 8:40],
    "reversed": lambda x: x[::-1, :, ::-3],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (5, 64)),
    "scalar": lambda x: x[1, 2, 3],
    "no dimensions": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}


def test_first_transfer_by_name_and_by_pickled_reference(a, b):
    x = numbers(3, 4)
    ref = a.publish("activations", x, step=7, readers=2)
    assert (ref.address, ref.name, ref.step) == (a.address, "activations", 7)
    assert same(b.receive(a.address, "activations", step=7), x)
    assert pickle.loads(pickle.dumps(ref)) == ref == tensord.Ref(str(ref))
    assert same(b.receive(pickle.loads(pickle.dumps(ref))), x)
    with pytest.raises(tensord.NotFoundError):
        b.receive(ref)


@pytest.mark.parametrize("dtype", "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split())
def test_numpy_dtypes(a, b, dtype):
    x = numbers(5, 3, dtype=dtype)
    assert same(b.receive(a.publish("x", x)), x)
    assert same(b.receive(a.publish("t", x.T)), x.T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_publish_takes_a_snapshot_of_any_layout(a, b, layout):
    x = numbers(3, 4, 64)
    future = a.publish_async("x", LAYOUTS[layout](x))
    x[...] = -1
    assert same(b.receive(future.result()), LAYOUTS[layout](numbers(3, 4, 64)))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layout", sorted(set(LAYOUTS) - {"broadcast", "scalar"}))
def test_out_is_filled_in_place_and_nothing_around_it(a, b, layout, shared):
    whole = b.empty((3, 4, 64)) if shared else np.empty((3, 4, 64), "f4")
    whole[...] = -1
    out, expected = LAYOUTS[layout](whole), whole.copy()
    x = LAYOUTS[layout](expected)[...] = numbers(*out.shape)
    assert b.receive(a.publish("x", x), out=out) is out
    assert same(whole, expected)


def test_a_large_staged_destination_moves_in_waves(a, b, monkeypatch):
    monkeypatch.setattr(tensord._plan, "WAVE_BYTES", 1000)
    x, out = numbers(2, 30, 20), np.zeros((20, 30, 2), "f4").T
    b.receive(a.publish("x", x), out=out)
    assert same(out, x)
    outs = {key: np.zeros((20, 30, 2), "f4").T for key in "pq"}
    b.receive(a.publish("group", {"p": x, "q": x + 1}), out=outs)
    assert same(outs, {"p": x, "q": x + 1})
    eventually(lambda: not a.ls())


@pytest.mark.parametrize(
    "out", [np.zeros(6, "i4"), np.zeros((2, 3), "f4"), np.zeros(12, "f4")[::2][:5]]
)
def test_a_wrong_out_fails_and_loses_nothing(a, b, out):
    ref = a.publish("x", numbers(6))
    with pytest.raises(tensord.InvalidArgumentError, match=r"float32\[6\]"):
        b.receive(ref, out=out)
    assert same(b.receive(ref), numbers(6))


def test_read_only_out_is_refused(a):
    ref = a.publish("x", b"abcd")
    for out in b"1234", np.frombuffer(b"1234", "u1"):
        with pytest.raises(tensord.InvalidArgumentError, match="read-only"):
            a.receive(ref, out=out)


def test_buffers_and_dlpack(a, b):
    x = numbers(4, 6)
    cases = [
        (b"abc", np.frombuffer(b"abc", "u1")),
        (array.array("h", [1, -2]), np.array([1, -2], "i2")),
        (memoryview(x)[::2], x[::2]),
        (x.astype(">f4"), x),
        (OnlyDLPack(x), x),
        (OnlyDLPack(x[1:, ::2]), x[1:, ::2]),
    ]
    for step, (value, expected) in enumerate(cases):
        assert same(b.receive(a.publish("x", value, step)), expected)
    out = np.zeros_like(x)
    b.receive(a.publish("y", x), out=OnlyDLPack(out))
    assert same(out, x)


def test_what_is_no_tensor_is_refused_by_name(a):
    with pytest.raises(TypeError, match="set is no tensor"):
        a.publish("x", {1, 2})
    with pytest.raises(tensord.InvalidArgumentError, match="datetime64"):
        a.publish("x", np.zeros(2, "datetime64[s]"))
    with pytest.raises(tensord.InvalidArgumentError, match="readers"):
        a.publish("x", b"1", readers=-1)
    with pytest.raises(tensord.InvalidArgumentError, match="-1 seconds"):
        a.receive("local", "x", timeout=-1)
    assert a.ls() == []


def test_strings_and_dead_tensors(a, b):
    got = b.receive(a.publish("words", np.array([["a", "\u00e9"], ["", "long" * 99]])))
    assert got.tolist() == [[b"a", "\u00e9".encode()], [b"", b"long" * 99]]
    assert b.receive(a.publish("dead", None)) is None
    assert b.receive(a.publish("dead", None, 1), out=np.zeros(3)) is None
    assert b.receive(a.publish("dead", None, 2), index=slice(1)) is None


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "int4_packed"])
def test_types_that_numpy_lacks_pass_through_as_raw_bytes(a, b, dtype):
    shape = {"bfloat16": (2, 2), "int4_packed": (4, 4)}.get(dtype, (2, 4))
    got = b.receive(a.publish("x", tensord.RawTensor(memoryview(b"12345678"), dtype, shape)))
    info = a.stat(b.publish("back", got))
    assert (info.tensor, bytes(got.data)) == ((dtype, shape, 8), b"12345678")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_torch_tensors(a, b, torch):
    x = torch.arange(24.0).view(4, 6)
    complex_x = torch.complex(x, x + 1)
    values = [
        x.bfloat16(),
        x.bfloat16().T,
        x.half()[1:, ::2],
        x > 7,
        x.bfloat16()[1, 2],
        x[:0],
        complex_x.conj(),
        complex_x.conj().imag,
        torch.nn.Parameter(x),
        torch.nn.Parameter(x) * 2,
    ]
    for step, value in enumerate(values):
        got = b.receive(a.publish("x", value, step, readers=2), framework="torch")
        out = b.receive(a.address, "x", step, out=torch.zeros(value.shape, dtype=value.dtype))
        for each in got, out:
            assert each.dtype == value.dtype and torch.equal(each, value)
    for value in x.to_sparse(), x.to_sparse_csr(), x.to("meta"):
        with pytest.raises(tensord.InvalidArgumentError, match="dense"):
            a.publish("y", value)


@pytest.mark.conda
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint32"])
def test_newer_torch_dtypes(a, b, torch, name):
    x = torch.arange(1.0, 25).view(4, 6).to(getattr(torch, name))
    for step, value in enumerate([x, x.T, OnlyDLPack(x)]):
        got = b.receive(a.publish("x", value, step), framework="torch")
        assert got.dtype == x.dtype and torch.equal(got.float(), (x.T if step == 1 else x).float())


def test_received_tensors_outlive_the_client(a, daemons, torch):
    with daemons[1].connect() as td:
        got = td.receive(a.publish("x", numbers(1 << 18)))
        part = td.receive(a.publish("g", {"p": numbers(99)}), framework="numpy")["p"][1:]
    with pytest.raises(tensord.FailedPreconditionError):
        td.publish("y", got)
    del td
    gc.collect()
    assert isinstance(got, torch.Tensor) and same(got.numpy(), numbers(1 << 18))
    assert same(part, numbers(99)[1:])


def test_lending_copies_nothing_and_reports_the_release(a, b):
    x = a.empty((256, 1024))
    x[...] = numbers(256, 1024)
    used = a.memory().used_bytes
    loans = [a.publish("x", x, step, lend=True) for step in range(3)]
    columns = a.publish("columns", x[:, 5:9], lend=True)
    assert a.memory().used_bytes == used and not loans[0].released.done()
    assert type(pickle.loads(pickle.dumps(loans[0]))) is tensord.Ref
    assert same(b.receive(loans[0]), x) and same(b.receive(columns), x[:, 5:9])
    b.decline(loans[1])
    assert a.drop("x", 2) == 1
    loans.append(a.publish("x", x, 3, lend=True, ttl=0.01))
    reasons = [loan.released.result(PATIENCE) for loan in loans]
    assert reasons == ["read", "declined", "dropped", "expired"]


def test_only_shared_memory_can_be_lent(a):
    for value in numbers(8), a.empty(8)[::-1]:
        with pytest.raises(tensord.InvalidArgumentError, match="shared|lent|lend"):
            a.publish("x", value, lend=True)


def test_a_mapped_receive_holds_the_release_until_it_is_let_go(a, daemons):
    x = a.empty(1024)
    x[...] = 3
    loan = a.publish("x", x, lend=True)
    with daemons[0].connect(framework="numpy") as td:
        mapped = td.receive(loan, mapped=True)
        x[0] = 4  # against the rules, but it shows that this is the same memory
        assert mapped[0] == 4 and not mapped.flags.writeable and not loan.released.done()
        del mapped
        assert loan.released.result(PATIENCE) == "read"
        assert same(td.receive(a.publish("y", x[::2], lend=True), mapped=True), x[::2])


def test_steady_steps_reuse_memory(a, b):
    x = numbers(1 << 18)
    for step in range(100):
        b.receive(a.publish("x", x, step))
    assert all(td.memory().regions_made <= 5 for td in (a, b))
    assert all(td.memory().region_bytes <= 50 * x.nbytes for td in (a, b))


def test_newest_stat_peek_and_renew(a, b):
    for step in range(5):
        a.publish("x", numbers(2) + step, step, keep=True, keep_last=2, metadata=b"m%d" % step)
    assert [key["step"] for key in a.ls("x")] == [3, 4]
    got = b.receive(a.address, "x", 1, newest=True, details=True)
    assert (got.step, got.metadata, got.value[0]) == (4, b"m4", 4)
    ref = a.publish("once", numbers(2), ttl=500)
    assert b.stat(a.address, "once").ref == ref
    assert same(b.receive(ref, peek=True), b.receive(ref, peek=True, index=...))
    b.renew(ref, ttl=9000)
    assert a.ls("once")[0]["ttl_s"] > 500
