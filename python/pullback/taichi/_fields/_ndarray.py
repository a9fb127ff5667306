"""`ti.ndarray`: an array that reaches kernels only as an argument."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from pullback.taichi._fields import _layout
from pullback.taichi._fields._field import Field, OfMatrices
from pullback.taichi._fields._storage import declare
from pullback.taichi._values._annotations import MatrixType


class Ndarray(Field):
    """An array that is passed to kernels as an argument. From Python it is used like a field."""

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self._storage.element_shape

    @property
    def element_type(self) -> object:
        return MatrixType._of(self.element_shape, self.dtype) if self.element_shape else self.dtype

    @property
    def grad(self) -> Any:
        """The gradient, an ndarray of the same shape. Without one it is None."""
        return self._own_grad if self._storage.core.has_gradient or self._is_flat else None

    def _array_shape(self, keep_dims: bool) -> tuple[int, ...]:
        """Unlike a field, it keeps the column of an n x 1 matrix."""
        return super()._array_shape(keep_dims=True)

    def _require_shape(self, action: str, shape: tuple[int, ...]) -> None:
        if shape != super()._array_shape(keep_dims=False):
            super()._require_shape(action, shape)

    def _in_kernel(self) -> NoReturn:
        raise TypeError("an ndarray can reach a kernel only as an argument annotated with ti.types.ndarray()")


class ScalarNdarray(Ndarray):
    """An ndarray of scalars."""


class FlatNdarray(ScalarNdarray):
    """What a `pullback.jax.differentiable` function has for an array. As of a tensor, a kernel or a field may take its
    last axes for those of an element.
    """

    _is_flat = True

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: object) -> FlatNdarray:
        storage = declare(dtype)
        storage.allocate(shape)
        return FlatNdarray(storage)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: dict[str, Any]) -> FlatNdarray:
        if function not in (np.zeros_like, np.empty_like) or len(args) + len(kwargs) > 1:
            self._refuse_arithmetic()
        return FlatNdarray.zeros(self.shape, self.dtype)

    def _refuse_arithmetic(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "inside a differentiable function an array is a ti.ndarray, which only kernels compute with; do this in a "
            "kernel or outside the function, or take a constant with ti.ad.constant"
        )

    __array__ = __neg__ = __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __matmul__ = _refuse_arithmetic
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = __rmatmul__ = _refuse_arithmetic


class MatrixNdarray(Ndarray, OfMatrices):
    """An ndarray of matrices."""


class VectorNdarray(Ndarray, OfMatrices):
    """An ndarray of vectors."""


# By the number of an element's axes.
NDARRAYS = ScalarNdarray, VectorNdarray, MatrixNdarray


def ndarray(dtype: object, shape: Any, needs_grad: bool | None = None) -> Ndarray:
    """An array of zeros, to pass to kernels. `dtype` may be a vector or matrix type."""
    storage = declare(dtype, needs_grad=needs_grad)
    storage.allocate(_layout.integers("shape", shape))
    return NDARRAYS[len(storage.element_shape)](storage)
