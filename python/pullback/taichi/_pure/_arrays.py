"""The arguments and results of a pure function, and the copies between them and fields."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import FlatNdarray
from pullback.taichi._kernels import _copy_kernel
from pullback.taichi._values import _dtypes


def holds_floats(field: Field) -> bool:
    return _dtypes.is_float(field.dtype._core)


def array_of(values: npt.NDArray[Any]) -> FlatNdarray:
    """Constants, whatever has been stripped."""
    array = FlatNdarray.zeros(values.shape, _dtypes.BY_NUMPY[values.dtype])
    array._on_host("from_numpy").copy_in(np.require(values, requirements=["C", "A"]))
    return array


def copy_of(field: Field) -> FlatNdarray:
    """With the axes of the elements after the field's own. Gradients flow through it."""
    array = FlatNdarray.zeros(field._array_shape(keep_dims=True), field.dtype)
    if holds_floats(field):
        array._storage.add_gradient()
    _copy_kernel.copy(array, field)
    return array
