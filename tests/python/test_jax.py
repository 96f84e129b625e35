"""JAX's arrays, in a process that has no PyTorch."""

import os

import numpy as np
import pytest
import tensord
from support import numbers, same

pytestmark = pytest.mark.jax


@pytest.fixture(scope="module")
def jax():
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    import jax

    return jax


@pytest.mark.parametrize(
    "dtype", "bool int4 uint8 int32 float32 bfloat16 float8_e4m3fn float4_e2m1fn complex64".split()
)
def test_every_type_comes_back_as_a_jax_array(a, b, jax, dtype):
    x = jax.device_put((numbers(3, 5) % 5).astype(getattr(jax.numpy, dtype)))
    ref = a.publish("x", {"x": x, "n": 3}, readers=2)
    got = b.receive(ref, framework="jax")["x"]
    assert isinstance(got, jax.Array) and same(np.asarray(got), np.asarray(x))
    assert b.stat(ref).contents["x"].dtype == dtype
    assert same(np.asarray(b.receive(ref, index={"x": slice(2)}, framework="jax")["x"]), x[:2])


def test_four_bit_floats_are_packed_low_half_first(a, b, jax):
    x = np.array([0.5, 6, -1, 2], jax.numpy.float4_e2m1fn)
    assert bytes(b.receive(a.publish("x", jax.device_put(x))).data) == b"\x71\x4a"


def test_64_bits_are_never_cut_down(a, b, jax):
    x = np.array([1 << 40])
    ref = a.publish("x", x, keep=True)
    assert same(b.receive(ref, framework="jax"), x)
    with jax.enable_x64(True):
        got = b.receive(ref, framework="jax")
        assert isinstance(got, jax.Array) and got.tolist() == [1 << 40]


def test_an_array_on_several_devices_is_sent_whole_and_cast(a, b, jax):
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    x = jax.device_put(numbers(4, 6) / 7, jax.NamedSharding(mesh, jax.P(None, "x")))
    assert len(x.addressable_shards) == 2
    got = b.receive(a.publish("x", x, dtype=jax.numpy.bfloat16))
    assert same(got, np.asarray(x.astype("bfloat16")))


def test_what_jax_cannot_give_or_take_is_named(a, jax):
    deleted = jax.device_put(numbers(2))
    deleted.delete()
    for leaf in deleted, jax.random.key(0):
        with pytest.raises((tensord.InvalidArgumentError, TypeError), match=r"value\['k'\]"):
            a.publish("x", {"k": leaf})
    with pytest.raises(tensord.InvalidArgumentError, match="immutable"):
        a.receive("local", "x", out=jax.device_put(numbers(2)))


def test_arrays_arrive_on_the_device_that_is_named(a, b, jax):
    second, x = jax.devices()[1], numbers(3, 5)
    ref = a.publish("x", {"x": x}, keep=True)
    a.push("q", {"x": x})
    for got in (
        b.receive(ref, device=second),
        b.receive(ref, device="cpu:1", framework="jax"),
        b.pull(a.address, "q", device=second),
    ):
        assert got["x"].devices() == {second} and same(np.asarray(got["x"]), x)
