"""CUDA memory that another library owns, as DLPack describes it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pullback import _core

# DLPack's numbers.
_CUDA = 2
_LEGACY_STREAM = 1
_DTYPES: dict[tuple[int, int, int], np.dtype[Any]] = {
    (code, 8 * size, 1): np.dtype(f"{kind}{size}")
    for code, kind, sizes in ((0, "i", (1, 2, 4, 8)), (1, "u", (1, 2, 4, 8)), (2, "f", (2, 4, 8)), (6, "b", (1,)))
    for size in sizes
}


class _Flags(NamedTuple):
    c_contiguous: bool
    forc: bool
    writeable: bool
    aligned: bool = True

    @property
    def num(self) -> object:
        return self


def _is_packed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """With the innermost axis first."""
    expected = 1
    for length, stride in zip(shape, strides, strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


class CudaArray:
    """It has those attributes of a NumPy array that the checks of an argument read, and keeps the memory alive."""

    def __init__(self, label: str, exported: _core.Exported, writable: bool) -> None:
        dtype = _DTYPES.get(exported.encoding)
        if dtype is None:
            code, bits, _ = exported.encoding
            raise TypeError(
                f"{label} holds DLPack's type {code} with {bits} bits but must hold integers, bool, f16, f32 or f64"
            )
        self.exported, self.address, self.dtype = exported, exported.address, dtype
        if self.address % dtype.itemsize:
            raise _core.InvalidArgument(
                f"{label} is not aligned to its elements of {dtype.itemsize} bytes; pass a copy"
            )
        shape, strides = exported.shape, exported.strides
        self.shape, self.ndim, self.nbytes = tuple(shape), len(shape), math.prod(shape) * dtype.itemsize
        self.strides = tuple(stride * dtype.itemsize for stride in strides)
        c_contiguous = _is_packed(shape[::-1], strides[::-1])
        self.flags = _Flags(c_contiguous, c_contiguous or _is_packed(shape, strides), writable)

    def overlaps(self, other: CudaArray) -> bool:
        """Both must be contiguous."""
        return max(self.address, other.address) < min(self.address + self.nbytes, other.address + other.nbytes)


def require_our_gpu(label: str, index: int, runtime: _core.Runtime, way_to_host: str) -> None:
    if not runtime.uses_cuda:
        raise _core.InvalidArgument(
            f"{label} is on cuda:{index} but kernels run on the CPU; use ti.init(arch=ti.cuda), or pass {way_to_host}"
        )
    if index != 0:
        raise _core.InvalidArgument(
            f"{label} is on cuda:{index} but kernels run on cuda:0; move it there, or choose the GPU with "
            "CUDA_VISIBLE_DEVICES"
        )


def is_cuda_array(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__") and value.__dlpack_device__()[0] == _CUDA


def export(label: str, array: Any) -> _core.Exported:
    """This also has the owner put the work that it has queued before ours."""
    try:
        try:
            capsule = array.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 0), copy=False)
        except TypeError:
            capsule = array.__dlpack__(stream=_LEGACY_STREAM)
        return _core.Exported(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise _core.InvalidArgument(f"{label} cannot be shared through DLPack: {error}") from error


def view(label: str, array: Any, runtime: _core.Runtime) -> CudaArray:
    require_our_gpu(label, array.__dlpack_device__()[1], runtime, "a NumPy array")
    exported = export(label, array)
    read_only = exported.read_only
    if read_only is None and exported.encoding in _DTYPES:
        # An old capsule has no flags, and its owner may be immutable, as JAX's arrays are.
        interface = getattr(array, "__cuda_array_interface__", None)
        read_only = interface is None or interface["data"][1]
    return CudaArray(label, exported, writable=not read_only)
