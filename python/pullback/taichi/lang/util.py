"""Scalar types to and from NumPy's, and whether PyTorch is there."""

import importlib.util as _importlib

import numpy as _np
import numpy.typing as _npt

from pullback.taichi._values import _dtypes


def has_pytorch() -> bool:
    return _importlib.find_spec("torch") is not None


def to_numpy_type(dt: object) -> type[_np.generic]:
    return _dtypes.resolve(dt)._numpy


def to_taichi_type(dt: _dtypes.DataType | _npt.DTypeLike) -> _dtypes.DataType:
    found = dt if isinstance(dt, _dtypes.DataType) else _dtypes.BY_NUMPY.get(_np.dtype(dt))
    if found is None:
        raise TypeError(f"dt is {dt!r} but must be bool, an integer type, float32 or float64")
    return found
