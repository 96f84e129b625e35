"""cuda_support.py does what the GPU suite relies on. These hold on the real driver too."""

import ctypes

import cuda_exporters
import cuda_support as cuda
import numpy as np
import pytest

VALUES = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)


@pytest.fixture
def gpu():
    with cuda.Gpu() as opened:
        yield opened
    assert not cuda.has_context(0)


@pytest.mark.parametrize("memory", ["device", "managed", "mapped", "pinned"])
@pytest.mark.parametrize(
    "index", [np.s_[...], np.s_[1], np.s_[1, 2, 3], np.s_[::-1, 1:4], np.s_[..., ::2], np.s_[:, :0]]
)
def test_views_read_and_write_as_numpy_does(gpu, memory, index):
    array, expected = gpu.array(VALUES, memory=memory), VALUES.copy()
    np.testing.assert_array_equal(array[index].download(), VALUES[index])
    array[index].upload(-VALUES[index])
    expected[index] *= -1
    np.testing.assert_array_equal(array.transpose().download(), expected.T)


def test_a_held_stream_stalls_only_itself(gpu):
    held, other, array = gpu.stream(), gpu.stream(), gpu.array(VALUES)
    with held.hold():
        before = array.queue_download(held)
        array[0].fill_bytes(0, held)
        array[1].upload(7, other)
        assert (array[1].download(other) == 7).all()
        assert not held.is_idle()
        np.testing.assert_array_equal(array[0].download(), VALUES[0])
    assert not array[0].download(held).any()
    np.testing.assert_array_equal(before[0], VALUES[0])


def test_dlpack_orders_the_consumers_stream(gpu):
    producer, consumer, unordered = gpu.stream(), gpu.stream(), gpu.stream()
    with producer.hold():
        exporter = gpu.array(VALUES, producer).dlpack()
        exporter.__dlpack__(stream=-1)
        unordered.synchronize()
        gpu.legacy_stream.synchronize()
        exporter.__dlpack__(stream=consumer.handle)
        exporter.__dlpack__()
        assert not any(consumer.is_idle() or gpu.legacy_stream.is_idle() for _ in range(20))
    np.testing.assert_array_equal(exporter.array.download(consumer), VALUES)
    assert exporter.streams == [-1, consumer.handle, None]
    assert exporter.borrowed == 0
    with pytest.raises(ValueError, match="stream=0"):
        exporter.__dlpack__(stream=0)


def test_numpy_reads_and_returns_a_capsule(gpu):
    exporter = gpu.array(VALUES, memory="pinned")[1:, ::2].dlpack(version=0)
    view = np.from_dlpack(exporter)
    np.testing.assert_array_equal(view, VALUES[1:, ::2])
    assert exporter.borrowed == 1
    del view
    assert exporter.borrowed == 0
    with pytest.raises(TypeError, match="max_version"):
        exporter.__dlpack__(max_version=(1, 0))


def test_a_versioned_capsule_says_that_it_is_read_only(gpu):
    array = gpu.array(VALUES)[2]
    exporter = array.dlpack(read_only=True)
    capsule = exporter.__dlpack__(max_version=(1, 1))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    managed = cuda_exporters.Versioned.from_address(pointer_of(capsule, b"dltensor_versioned"))
    assert (managed.major, managed.flags, managed.tensor.data) == (1, 1, array.address)
    assert (managed.tensor.shape[:2], managed.tensor.strides[:2]) == ([5, 6], [6, 1])
    assert (exporter.__dlpack_device__(), exporter.borrowed) == ((2, 0), 1)


def test_the_array_interface_names_the_stream(gpu):
    stream = gpu.stream()
    array = gpu.array(VALUES, stream)
    assert array[:, 1].array_interface().__cuda_array_interface__ == {
        "version": 3,
        "shape": (4, 6),
        "typestr": "<i4",
        "data": (array.address + 24, False),
        "strides": (120, 4),
        "stream": stream.handle,
    }


def test_a_spoilt_capture_raises(gpu):
    stream = gpu.stream()
    with stream.capture():
        pass
    with pytest.raises(cuda.CudaError, match="INVALIDATED"), stream.capture():
        with pytest.raises(cuda.CudaError, match="UNSUPPORTED"):
            stream.synchronize()
