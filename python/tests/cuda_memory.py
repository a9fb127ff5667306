"""Another library's memory and streams on the simulated driver, and arrays that it shares through DLPack."""

import contextlib
import ctypes
import functools
import threading
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
from support import SIMULATED_DRIVER

COUNTERS = ("waits", "copies_to_host", "copies_to_device")


@functools.cache
def _driver():
    library, context = ctypes.CDLL(str(SIMULATED_DRIVER)), c_void_p()
    library.pullbackSimulatorGet.restype = c_int64
    assert library.cuInit(0) == 0
    assert library.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
    return library, context


def counts():
    return {name: _driver()[0].pullbackSimulatorGet(name.encode()) for name in COUNTERS}


def call(name, *arguments):
    """The simulator's counters are left to count the product's calls alone."""
    (library, context), before = _driver(), counts()
    assert library.cuCtxPushCurrent_v2(context) == 0
    result = getattr(library, name)(*arguments)
    assert library.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
    assert result == 0, f"{name} gave {result}"
    for counter, value in before.items():
        library.pullbackSimulatorSet(counter.encode(), c_int64(value))


class _Current(threading.local):
    stream = 0


current = _Current()


@contextlib.contextmanager
def on_stream(stream=None):
    """The default is a new one that does not order itself with the legacy stream, as PyTorch's do not."""
    if stream is None:
        call("cuStreamCreate", byref(handle := c_void_p()), 1)
        stream = handle.value
    outer, current.stream = current.stream, stream
    try:
        yield stream
    finally:
        current.stream = outer


def order(first, then):
    call("cuEventCreate", byref(event := c_void_p()), 2)
    call("cuEventRecord", event, c_void_p(first))
    call("cuStreamWaitEvent", c_void_p(then), event, 0)
    call("cuEventDestroy_v2", event)


def _pinned(size):
    call("cuMemHostAlloc", byref(pointer := c_void_p()), c_size_t(size), 0)
    return pointer


class Memory:
    """All its work is queued on the current stream, and nothing waits for any other."""

    def __init__(self, size):
        self.size, self._stream = size, current.stream
        call("cuMemAlloc_v2", byref(address := c_uint64()), c_size_t(max(size, 1)))
        self.address = address.value

    def upload(self, source):
        if self.size:
            ctypes.memmove(staged := _pinned(self.size), source, self.size)
            call("cuMemcpyHtoDAsync_v2", c_uint64(self.address), staged, c_size_t(self.size), c_void_p(current.stream))

    def download(self, target):
        if self.size:
            staged, stream = _pinned(self.size), c_void_p(current.stream)
            call("cuMemcpyDtoHAsync_v2", staged, c_uint64(self.address), c_size_t(self.size), stream)
            call("cuStreamSynchronize", stream)
            ctypes.memmove(target, staged, self.size)

    def __del__(self):
        # A caching allocator gives it to the next user of the same stream at once.
        call("cuMemsetD8Async", c_uint64(self.address), 0xFF, c_size_t(self.size), c_void_p(self._stream))


class _Tensor(ctypes.Structure):
    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


_Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter))


class _Versioned(ctypes.Structure):
    _fields_ = (
        *(("major", c_int32), ("minor", c_int32), ("context", c_void_p), ("deleter", _Deleter)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


# What each capsule keeps alive until its consumer lets go.
exports = {}
_release = _Deleter(lambda address: exports.pop(address) and None)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_OLD_NAME, _NEW_NAME = b"dltensor", b"dltensor_versioned"


def capsule(memory, offset, like, flags=None):
    """`like` is a NumPy array with the same type, shape and strides. Without flags the capsule is an old one."""
    axes = c_int64 * like.ndim
    shape, strides = axes(*like.shape), axes(*(stride // like.itemsize for stride in like.strides))
    code = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}[like.dtype.kind]
    tensor = _Tensor(memory.address, 2, 0, like.ndim, code, 8 * like.itemsize, 1, shape, strides, offset)
    managed = _Managed(tensor, None, _release) if flags is None else _Versioned(1, 0, None, _release, flags, tensor)
    exports[ctypes.addressof(managed)] = managed, shape, strides, memory
    return _new_capsule(ctypes.addressof(managed), _OLD_NAME if flags is None else _NEW_NAME, None)


class Array:
    """As CuPy's. Indexing gives a view."""

    def __init__(self, values, read_only=False, device=0, misalignment=0):
        self._whole = self._like = np.array(values, order="K")
        self.read_only, self._device, self._misalignment = read_only, device, misalignment
        self._memory = Memory(self._whole.nbytes)
        self.set(values)

    def set(self, values):
        self._whole[...] = values
        self._memory.upload(self._whole.ctypes.data)

    def get(self):
        self._memory.download(self._whole.ctypes.data)
        return self._like.copy()

    def __getitem__(self, key):
        view = object.__new__(type(self))
        vars(view).update(vars(self), _like=self._like[key])
        return view

    def _export(self, stream, flags):
        assert stream == 1
        order(current.stream, then=stream)
        offset = self._like.ctypes.data - self._whole.ctypes.data + self._misalignment
        return capsule(self._memory, offset, self._like, flags)

    def __dlpack_device__(self):
        return 2, self._device

    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        return self._export(stream, int(self.read_only))


class OldArray(Array):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self._export(stream, None)

    @property
    def __cuda_array_interface__(self):
        return {"data": (self._memory.address, self.read_only)}
