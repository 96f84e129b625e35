"""Objects that offer a cuda.Array through one protocol each, as a framework's tensor would."""

import ctypes
import sys
from ctypes import c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

_DEVICE_TYPES = {"device": 2, "mapped": 2, "pinned": 3, "managed": 13}
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_NO_ORDERING, _LEGACY = -1, 1

_Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class Unversioned(ctypes.Structure):
    NAME = b"dltensor"
    _fields_ = [("tensor", Tensor), ("owner", c_void_p), ("deleter", _Deleter)]


class Versioned(ctypes.Structure):
    NAME = b"dltensor_versioned"
    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("owner", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


class _Loan:
    """A capsule has no destructor here, as one written in Python would lose an exception that is
    being raised. Instead the loan keeps it, and sees whether anybody else still does."""

    by_address = {}

    def __init__(self, managed):
        self.managed = managed
        self.deleted = False
        self.capsule = _new_capsule(ctypes.addressof(managed), managed.NAME, None)
        self.by_address[ctypes.addressof(managed)] = self

    def is_open(self):
        if '"used_' in repr(self.capsule):
            return not self.deleted
        return sys.getrefcount(self.capsule) > 2


@_Deleter
def _delete(address):
    _Loan.by_address[address].deleted = True


class DLPack:
    """`version` 0 is a producer from before `max_version`. `streams` is what consumers gave."""

    def __init__(self, array, version, read_only):
        self.array, self.version, self.read_only = array, version, read_only
        self.streams = []
        self._loans = []

    @property
    def borrowed(self):
        """How many of its capsules consumers have yet to let go of."""
        return sum(loan.is_open() for loan in self._loans)

    def __dlpack_device__(self):
        array = self.array
        return _DEVICE_TYPES[array.memory], 0 if array.memory == "pinned" else array.gpu.ordinal

    def __dlpack__(self, *, stream=None, **newer):
        if unknown := set(newer) - (
            {"max_version", "dl_device", "copy"} if self.version else set()
        ):
            raise TypeError(f"__dlpack__() got an unexpected keyword argument {unknown.pop()!r}")
        if newer.get("copy") or newer.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("this array is only exported where it is")
        if stream is not None and (stream == 0 or stream < _NO_ORDERING):
            raise ValueError(f"DLPack does not allow stream={stream} for CUDA")

        if (newer.get("max_version") or (0, 0))[0] >= 1:
            managed = Versioned(major=1, flags=int(self.read_only))
        elif self.read_only:
            raise BufferError("DLPack 0 cannot say that an array is read-only")
        else:
            managed = Unversioned()
        managed.tensor, managed.deleter = self._tensor(), _delete

        self.streams.append(stream)
        if stream != _NO_ORDERING and self.array.stream:
            self.array.stream.precede(stream or _LEGACY)
        self._loans.append(_Loan(managed))
        return self._loans[-1].capsule

    def _tensor(self):
        array, size = self.array, self.array.dtype.itemsize
        dimensions = c_int64 * len(array.shape)
        return Tensor(
            array.address,
            *self.__dlpack_device__(),
            rank=len(array.shape),
            code=_TYPE_CODES[array.dtype.kind],
            bits=8 * size,
            lanes=1,
            shape=dimensions(*array.shape),
            strides=dimensions(*(stride // size for stride in array.strides)),
        )


class ArrayInterface:
    def __init__(self, array, read_only):
        self.array, self.read_only = array, read_only

    @property
    def __cuda_array_interface__(self):
        array = self.array
        return {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (array.address if array.nbytes else 0, self.read_only),
            "strides": None if array.contiguous else array.strides,
            "stream": array.stream and array.stream.handle,
        }
