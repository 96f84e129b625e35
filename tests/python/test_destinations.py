"""A destination that cannot hold the result is an error, and the tensor stays published."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import tensord
from numpy.lib.stride_tricks import as_strided
from support import PATIENCE, OnlyDLPack, await_parked, free_storage, numbers, same


def refused(reader, ref, value, text, **options):
    """In both forms of the call. The only share must still be there afterwards."""
    with pytest.raises(tensord.InvalidArgumentError, match=text):
        reader.receive(ref, **options)
    with pytest.raises(tensord.InvalidArgumentError, match=text):
        reader.receive_async(ref, **options).result()
    assert same(reader.receive(ref), value)


def memory_of(td, shared):
    return td.empty(8192) if shared else np.zeros(8192, "f4")


SELF_OVERLAPPING = {
    "expanded rows": (0, 4),
    "expanded columns": (4, 0),
    "sliding window": (4, 4),
    "long runs": (128, 4),
    "interleaved": (8, 12),
    "backwards": (-128, 4),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layout", SELF_OVERLAPPING)
def test_a_tensor_that_overlaps_itself(a, b, layout, shared):
    x = numbers(4, 64)
    out = as_strided(memory_of(b, shared)[4096:], x.shape, SELF_OVERLAPPING[layout])
    refused(b, a.publish("x", x), x, "overlap|twice", out=out)


OVERLAPPING_PAIRS = {
    "one element": lambda m: (m[:1024].reshape(32, 32), m[1023:2047].reshape(32, 32)),
    "transposed": lambda m: (m[:1024].reshape(32, 32), m[:1024].reshape(32, 32).T),
    "both staged": lambda m: (m[:2048:2].reshape(32, 32), m[2:2050:2].reshape(32, 32)),
    "columns": lambda m: (m[:2048].reshape(32, 64)[:, :32], m[:2048].reshape(32, 64)[:, 31:63]),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("layout", OVERLAPPING_PAIRS)
def test_keys_that_overlap_each_other(a, b, layout, shared):
    group = {"p": numbers(32, 32), "q": -numbers(32, 32)}
    out = dict(zip(group, OVERLAPPING_PAIRS[layout](memory_of(b, shared)), strict=True))
    refused(b, a.publish("g", group), group, "overlap|twice", out=out)


def test_keys_that_interleave_without_overlap_are_filled(a, b):
    group, memory = {"p": numbers(99), "q": -numbers(99)}, np.zeros(198, "f4")
    out = {"p": memory[::2], "q": memory[1::2]}
    b.receive(a.publish("g", group), out=out)
    assert same(out, group)


@pytest.mark.parametrize("transposed", [False, True])
def test_blocks_of_one_buffer_named_twice(a, b, transposed):
    x, cache = numbers(2, 2, 32, 32), np.zeros((4, 32, 32), "f4")
    cache = cache.swapaxes(1, 2) if transposed else cache
    out = tensord.Blocks([cache, cache[1:]], [0, 1])
    refused(b, a.publish("kv", x), x, "overlap|twice", out=out)


@pytest.mark.parametrize("kind", ["ordinary", "shared", "transposed"])
def test_tied_weights_take_equal_tensors_and_refuse_different_ones(a, b, c, kind):
    tied = b.empty((32, 32)) if kind == "shared" else np.zeros((32, 32), "f4")
    out = dict.fromkeys(["embed", "head"], tied.T if kind == "transposed" else tied)
    equal = {"embed": numbers(32, 32), "head": numbers(32, 32)}
    assert same(b.receive(a.publish("equal", equal), out=out), equal)

    different = {"embed": numbers(32, 32), "head": numbers(32, 32)}
    different["head"][-1, -1] = -1
    ref = a.publish("different", different)
    with pytest.raises(tensord.InvalidArgumentError, match="embed.*head|head.*embed"):
        b.receive_broadcast(ref, hosts=[b.address], out=out)
    refused(b, ref, different, "embed.*head|head.*embed", out=out)

    halves = [{key: each[rows] for key, each in different.items()} for rows in np.s_[:9, 9:]]
    refs = [td.publish("half", half) for td, half in zip((a, c), halves, strict=True)]
    with pytest.raises(tensord.InvalidArgumentError, match="embed.*head|head.*embed"):
        b.gather(refs, dim=0, out=out)
    assert same(b.gather(refs, dim=0), different)


class Immutable(OnlyDLPack):
    __module__ = "jax.stand_in"


@pytest.mark.filterwarnings("ignore:The given (NumPy array|buffer) is not writ")
def test_read_only_and_immutable_arrays(a, b, torch):
    x = numbers(1024)
    pages = np.frombuffer(mmap.mmap(-1, x.nbytes, prot=mmap.PROT_READ), "f4")
    locked = np.zeros_like(x)
    locked.flags.writeable = False
    mapped = b.receive(b.publish("own", x), mapped=True, framework="torch")
    outs = [locked, memoryview(locked), torch.from_numpy(pages), mapped, Immutable(x * 0)]
    outs += [OnlyDLPack(torch.from_numpy(pages)), tensord.RawTensor(bytes(4096), "float32", [1024])]
    for step, out in enumerate(outs):
        refused(b, a.publish("x", x, step), x, "read-only", out=out)
        refused(b, a.publish("g", {"k": x}, step), {"k": x}, "read-only", out={"k": out})
    x = x.reshape(1, 1, 1024)
    refused(b, a.publish("kv", x), x, "read-only", out=tensord.Blocks([locked[None]], [0]))


def test_storage_that_was_freed_before_the_call(a, b, torch):
    x = numbers(1, 2, 8)
    layouts = [lambda t: t[:16].view(1, 2, 8), lambda t: t[16:].view(1, 2, 8)]
    layouts += [
        lambda t: t.view(1, 2, 16)[..., ::2],
        lambda t: tensord.Blocks([t.view(4, 8)], [0, 3]),
    ]
    for step, layout in enumerate(layouts):
        flat = torch.zeros(32)
        out = layout(flat)
        free_storage(flat)
        refused(b, a.publish("x", x, step), x, "freed", out=out)
        refused(b, a.publish("g", {"k": x}, step), {"k": x}, "freed", out={"k": out})


@pytest.mark.parametrize("kind", ["tensor", "group", "blocks"])
def test_storage_that_is_freed_during_the_receive(a, b, torch, kind):
    tensor, x = torch.zeros(4, 1 << 16), numbers(1, 4, 1 << 16)
    out, value = {
        "tensor": (tensor[None], x),
        "group": ({"k": tensor[None]}, {"k": x}),
        "blocks": (tensord.Blocks([tensor], range(4)), x),
    }[kind]
    future = b.receive_async(a.address, "x", out=out)
    await_parked(a)
    free_storage(tensor)
    ref = a.publish("x", value)
    with pytest.raises(tensord.FailedPreconditionError, match="freed"):
        future.result(PATIENCE)
    assert same(b.receive(ref), value)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_pending_receive_keeps_the_old_storage_alive(a, b, torch, grouped):
    memory = np.zeros((8, 8), "f4")
    layer, watch = torch.nn.Linear(8, 8, bias=False), weakref.ref(memory)
    layer.weight.data = torch.from_numpy(memory)
    del memory
    future = b.receive_async(a.address, "w", out={"w": layer.weight} if grouped else layer.weight)
    layer.double()
    gc.collect()
    memory = watch()
    assert memory is not None
    a.publish("w", {"w": numbers(8, 8)} if grouped else numbers(8, 8))
    future.result(PATIENCE)
    assert same(memory, numbers(8, 8)) and not layer.weight.any()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", ["tensor", "transposed", "group", "blocks", "future", "broadcast"])
def test_autograd_notices_that_a_saved_tensor_was_received_into(a, b, torch, kind, shared):
    weight = b.empty((4, 4), torch.float32).zero_() if shared else torch.zeros(4, 4)
    out, value = {
        "transposed": (weight.T, numbers(4, 4)),
        "group": ({"w": weight}, {"w": numbers(4, 4)}),
        "blocks": (tensord.Blocks([weight], range(4)), numbers(1, 4, 4)),
    }.get(kind, (weight, numbers(4, 4)))
    future = b.receive_async(a.address, "w", out=out) if kind == "future" else None
    loss = (torch.ones(4, 4, requires_grad=True) * weight).sum()
    ref = a.publish("w", value)
    if future:
        future.result(PATIENCE)
    elif kind == "broadcast":
        b.receive_broadcast(ref, hosts=[b.address], out=out)
    else:
        b.receive(ref, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_inference_tensors_are_destinations(a, b, torch):
    with torch.inference_mode():
        inference = torch.zeros(5)
    for step, out in enumerate([torch.nn.Parameter(torch.zeros(5)), inference]):
        assert b.receive_async(a.publish("x", numbers(5), step), out=out).result() is out
        assert out.tolist() == [0, 1, 2, 3, 4]


def test_share_keeps_views_of_a_parameter(a, b, torch):
    model = torch.nn.Module()
    model.fused = torch.nn.Parameter(torch.zeros(6, 4))
    model.alone = torch.nn.Parameter(torch.zeros(4, 3).T)
    model.register_buffer("rows", model.fused.data[2:4], persistent=False)
    model.register_buffer("bits", model.fused.data.view(torch.int32), persistent=False)
    model.cached = [model.fused.data.T]
    b.share(model)
    x = torch.arange(24.0).view(6, 4)
    b.receive(a.publish("w", {"fused": x, "alone": x[:3]}), out=model.state_dict())
    assert torch.equal(model.rows, x[2:4]) and torch.equal(model.cached[0], x.T)
    assert torch.equal(model.bits, x.view(torch.int32))
    lent = a.receive(b.publish("back", model.state_dict(), lend=True))
    assert same(lent, {"fused": x.numpy(), "alone": x[:3].numpy()})


def test_a_share_that_is_refused_moves_nothing(b, torch):
    model = torch.nn.Linear(4, 4)
    free_storage(model.bias)
    address = model.weight.data_ptr()
    with pytest.raises(tensord.InvalidArgumentError, match="freed"):
        b.share(model)
    assert model.weight.data_ptr() == address
