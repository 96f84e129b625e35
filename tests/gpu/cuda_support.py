"""GPUs for Python tests, on the real driver or the test driver, whichever is libcuda.so.1.

Helpers leave the thread's context as it was, and the test driver neither counts nor fails their
calls. Memory is freed by `Array.free` or `Gpu.close`, never by the garbage collector, because
freeing waits for every stream, held ones included.
"""

import contextlib
import ctypes
import functools
from ctypes import byref, c_char_p, c_double, c_int, c_int64, c_uint64

import numpy as np
from cuda_exporters import ArrayInterface, DLPack

LEGACY, PER_THREAD = 1, 2  # the default streams' handles
OUT_OF_MEMORY, NOT_READY, ILLEGAL_ADDRESS, UNKNOWN = 2, 600, 700, 999

_NON_BLOCKING = _PORTABLE = _ATTACH_GLOBAL = _PINNED = _ON_DEVICE = 1
_NO_TIMING = 2
_READ_WRITE = 3
_RDMA_WITH_MAPPINGS = 110

_libc = ctypes.CDLL(None)
_semaphores = []  # never freed: after a fault, nothing says when a host function has returned


class CudaError(Exception):
    def __init__(self, call, status):
        name = c_char_p()
        library().cuGetErrorName(status, byref(name))
        super().__init__(f"{call} gave {(name.value or b'?').decode()} ({status})")
        self.status = status


@functools.cache
def library():
    loaded = ctypes.CDLL("libcuda.so.1")
    as_test = getattr(loaded, "test_driver_as_test", lambda change: None)
    as_test(1)
    status = loaded.cuInit(0)
    as_test(-1)
    if status:
        raise OSError(f"cuInit gave {status}")
    return loaded


def status_of(name, *arguments):
    """Calls the driver as the library under test would. An int is passed as 64 bits."""
    words = [c_uint64(a) if isinstance(a, int) else a for a in arguments]
    return getattr(library(), name)(*words)


def call(name, *arguments):
    """Calls the driver as a test, and raises CudaError if it fails."""
    with _as_test():
        if status := status_of(name, *arguments):
            raise CudaError(name, status)


def make(name, *arguments):
    """`call`, for those that return a number or a handle through their first argument."""
    result = c_uint64()
    call(name, byref(result), *arguments)
    return result.value


def device_count():
    return make("cuDeviceGetCount")


def has_context(ordinal):
    """Whether this process has the device's primary context."""
    active = c_int()
    call("cuDevicePrimaryCtxGetState", ordinal, byref(c_int()), byref(active))
    return bool(active.value)


class Controls:
    """The test driver's controls, as README.md describes them."""

    def __init__(self, driver):
        self._driver = driver
        driver.test_driver_count.restype = c_int64

    def reset(self):
        self._driver.test_driver_reset()

    def seed(self, seed):
        self._driver.test_driver_seed(c_uint64(seed))

    def profile(self, *words):
        self._driver.test_driver_profile(",".join(words).encode())

    def fail_call(self, name=None, nth=1, status=UNKNOWN):
        self._driver.test_driver_fail_call(name and name.encode(), nth, status)

    def fail_rate(self, rate):
        self._driver.test_driver_fail_rate(c_double(rate))

    def fault(self, device):
        self._driver.test_driver_fault(device)

    def hold_library(self, after=0):
        self._driver.test_driver_hold_library(c_int64(after))

    def release_library(self):
        self._driver.test_driver_release_library()

    def count(self, name):
        return self._driver.test_driver_count(name.encode())


@functools.cache
def controls():
    """None on the real driver."""
    return Controls(library()) if hasattr(library(), "test_driver_count") else None


@contextlib.contextmanager
def _as_test():
    change = library().test_driver_as_test if controls() else lambda by: None
    change(1)
    try:
        yield
    finally:
        change(-1)


def _clean_up(name, *arguments):
    try:
        call(name, *arguments)
    except CudaError as error:
        if error.status != ILLEGAL_ADDRESS:  # a faulted context answers everything so
            raise


class Gpu:
    """A device's primary context, or a new one, and all that is made from it."""

    def __init__(self, ordinal=0, own_context=False):
        self.ordinal = ordinal
        self._own_context = own_context
        if own_context:
            self.context = make("cuCtxCreate_v2", 0, ordinal)
            make("cuCtxPopCurrent_v2")
        else:
            self.context = make("cuDevicePrimaryCtxRetain", ordinal)
        self._holds = []
        self._clean_ups = {}  # for each handle or address, the calls that give it back
        self.legacy_stream = Stream(self, LEGACY)
        self.per_thread_stream = Stream(self, PER_THREAD)
        self._own_stream = self.stream()
        self.allocate(1)  # the test driver takes a context that never had memory for a mistake

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for hold in self._holds:
            hold.release()
        with self.current():
            _clean_up("cuCtxSynchronize")
        for handle in reversed(list(self._clean_ups)):
            self.free(handle)
        if self._own_context:
            _clean_up("cuCtxDestroy_v2", self.context)
        else:
            _clean_up("cuDevicePrimaryCtxRelease_v2", self.ordinal)

    @contextlib.contextmanager
    def current(self):
        call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            make("cuCtxPopCurrent_v2")

    def call(self, name, *arguments):
        with self.current():
            call(name, *arguments)

    def _own(self, maker, destroyer, *arguments):
        with self.current():
            handle = make(maker, *arguments)
        self._clean_ups[handle] = [(destroyer, handle)]
        return handle

    def stream(self, blocking=False):
        """A blocking stream is tied to the legacy default stream."""
        flags = 0 if blocking else _NON_BLOCKING
        return Stream(self, self._own("cuStreamCreate", "cuStreamDestroy_v2", flags))

    def allocate(self, size, memory="device"):
        """Returns an address of "device", "managed", "mapped" or "pinned" memory. Mapped memory
        has a mapping for each granule, as PyTorch's expandable segments have."""
        if memory == "mapped":
            return self._map_granules(size)
        maker, destroyer, *flags = {
            "device": ("cuMemAlloc_v2", "cuMemFree_v2"),
            "managed": ("cuMemAllocManaged", "cuMemFree_v2", _ATTACH_GLOBAL),
            "pinned": ("cuMemHostAlloc", "cuMemFreeHost", _PORTABLE),
        }[memory]
        return self._own(maker, destroyer, size, *flags)

    def _map_granules(self, size):
        rdma_capable = make("cuDeviceGetAttribute", _RDMA_WITH_MAPPINGS, self.ordinal)
        properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, self.ordinal, 0, 0, rdma_capable << 8)
        with self.current():
            granule = make("cuMemGetAllocationGranularity", properties, 0)
            size += -size % granule
            base = make("cuMemAddressReserve", size, 0, 0, 0)
            starts = range(base, base + size, granule)
            for start in starts:
                handle = make("cuMemCreate", granule, properties, 0)
                call("cuMemMap", start, granule, 0, handle, 0)
                call("cuMemRelease", handle)
            call(
                "cuMemSetAccess", base, size, (c_int * 3)(_ON_DEVICE, self.ordinal, _READ_WRITE), 1
            )
        self._clean_ups[base] = [("cuMemUnmap", start, granule) for start in starts]
        self._clean_ups[base].append(("cuMemAddressFree", base, size))
        return base

    def free(self, address):
        with self.current():
            for clean_up in self._clean_ups.pop(address):
                _clean_up(*clean_up)

    def empty(self, shape, dtype=np.uint8, memory="device"):
        layout = np.empty(shape, dtype)
        base = self.allocate(max(layout.nbytes, 1), memory)
        return Array(_Allocation(self, base, layout.ctypes.data, memory), layout)

    def array(self, values, stream=None, memory="device"):
        values = np.asarray(values)
        return self.empty(values.shape, values.dtype, memory).upload(values, stream)


class Stream:
    def __init__(self, gpu, handle):
        self.gpu = gpu
        self.handle = handle

    def synchronize(self):
        self.gpu.call("cuStreamSynchronize", self.handle)

    def is_idle(self):
        try:
            self.gpu.call("cuStreamQuery", self.handle)
        except CudaError as error:
            if error.status != NOT_READY:
                raise
            return False
        return True

    def precede(self, handle):
        """Makes the stream with this handle wait for the work that this one has now."""
        with self.gpu.current():
            event = make("cuEventCreate", _NO_TIMING)
            try:
                call("cuEventRecord", event, self.handle)
                call("cuStreamWaitEvent", handle, event, 0)
            finally:
                call("cuEventDestroy_v2", event)

    def hold(self):
        """Later work in this stream waits until the result is released, or its `with` ends."""
        return Hold(self)

    @contextlib.contextmanager
    def capture(self, mode=0):
        """Captures a graph, by default in the global mode. Raises if anything spoils it."""
        self.gpu.call("cuStreamBeginCapture_v2", self.handle, mode)
        try:
            yield
        finally:
            graph = c_uint64()
            self.gpu.call("cuStreamEndCapture", self.handle, byref(graph))
            self.gpu.call("cuGraphDestroy", graph)


class Hold:
    def __init__(self, stream):
        self._semaphore = (c_uint64 * 8)()
        _semaphores.append(self._semaphore)
        _libc.sem_init(self._semaphore, 0, 0)
        # sem_wait itself is the host function, so the driver's thread never needs the GIL.
        stream.gpu.call("cuLaunchHostFunc", stream.handle, _libc.sem_wait, self._semaphore)
        stream.gpu._holds.append(self)

    def release(self):
        _libc.sem_post(self._semaphore)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


class _Allocation:
    """What the views of one array share."""

    def __init__(self, gpu, base, layout_base, memory):
        self.gpu, self.base, self.layout_base, self.memory = gpu, base, layout_base, memory
        self.stream = None


class Array:
    """An array on a GPU. A host array that is never touched works out its views."""

    def __init__(self, allocation, layout):
        self._allocation, self._layout = allocation, layout
        self.gpu, self.memory = allocation.gpu, allocation.memory
        self.address = allocation.base + layout.ctypes.data - allocation.layout_base
        self.shape, self.strides, self.dtype = layout.shape, layout.strides, layout.dtype
        self.nbytes, self.contiguous = layout.nbytes, layout.flags.c_contiguous

    def _view(self, layout):
        if layout.size and not np.may_share_memory(layout, self._layout):
            raise ValueError("that would be a copy, not a view")
        return Array(self._allocation, layout)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return self._view(self._layout[index if ... in index else (*index, ...)])

    def reshape(self, *shape):
        return self._view(self._layout.reshape(*shape))

    def transpose(self, *axes):
        return self._view(self._layout.transpose(*axes))

    def view(self, dtype):
        return self._view(self._layout.view(dtype))

    @property
    def stream(self):
        """Where its memory was last queued to be written or read, or None."""
        return self._allocation.stream

    def _runs(self):
        """The address of each contiguous run, in the elements' order, and the runs' size."""
        outer, size = len(self.shape), self.dtype.itemsize
        while outer and (self.shape[outer - 1] == 1 or self.strides[outer - 1] == size):
            outer -= 1
            size *= self.shape[outer]
        starts = np.array(self.address)
        for length, stride in zip(self.shape[:outer], self.strides):
            starts = np.add.outer(starts, np.arange(length) * stride)
        return starts.ravel().tolist() if self.nbytes else [], size

    @contextlib.contextmanager
    def _queueing(self, stream):
        with self.gpu.current():
            yield (stream or self.gpu._own_stream).handle
        if stream:
            self._allocation.stream = stream
        else:
            self.gpu._own_stream.synchronize()

    def _copy(self, host, to_device, stream):
        starts, size = self._runs()
        with self._queueing(stream) as handle:
            for i, start in enumerate(starts):
                ends = (start, host.ctypes.data + i * size)
                call("cuMemcpyAsync", *(ends if to_device else ends[::-1]), size, handle)

    def _host_array(self, pinned):
        if not pinned or not self.nbytes:
            return np.empty(self.shape, self.dtype)
        memory = (ctypes.c_char * self.nbytes).from_address(
            self.gpu.allocate(self.nbytes, "pinned")
        )
        return np.frombuffer(memory, self.dtype).reshape(self.shape)

    def upload(self, values, stream=None):
        """Queued on `stream`, or with none done now, whatever other streams have."""
        host = self._host_array(pinned=stream is not None)
        host[...] = values
        self._copy(host, True, stream)
        return self

    def fill_bytes(self, value, stream=None):
        starts, size = self._runs()
        with self._queueing(stream) as handle:
            for start in starts:
                call("cuMemsetD8Async", start, value, size, handle)
        return self

    def queue_download(self, stream):
        """Returns an array that is filled when `stream` gets there, and lasts as the Gpu does."""
        host = self._host_array(pinned=True)
        self._copy(host, False, stream)
        return host

    def download(self, stream=None):
        """After the work that `stream` has, or with none now, whatever other streams have."""
        if stream:
            stream.synchronize()
        host = self._host_array(pinned=False)
        self._copy(host, False, None)
        return host

    def free(self):
        """Frees the memory of all its views. May wait for every stream."""
        self.gpu.free(self._allocation.base)

    def dlpack(self, version=1, read_only=False):
        return DLPack(self, version, read_only)

    def array_interface(self, read_only=False):
        return ArrayInterface(self, read_only)
