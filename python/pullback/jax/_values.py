"""Arguments and results on their way between JAX and kernels."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._fields._constants import leaves
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import FlatNdarray
from pullback.taichi._pure import _arrays
from pullback.taichi._tracking._tracked import is_live, value_of
from pullback.taichi._tracking._ufuncs import TrackedArray
from pullback.taichi._values import _dtypes
from pullback.taichi._values._matrix import Matrix

Values = npt.NDArray[Any]


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: Any) -> Spec:
        """As JAX will hold it."""
        dtype = array.dtype._numpy if isinstance(array, Field) else array.dtype
        return Spec(tuple(array.shape), jax.dtypes.canonicalize_dtype(dtype))

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_key(array: Any) -> bool:
    """From `jax.random.key`, or like one from `jax.random.PRNGKey`."""
    return bool(jnp.issubdtype(array.dtype, jax.dtypes.prng_key)) or (array.dtype, array.shape) == (np.uint32, (2,))


def to_operand(label: str, array: Any) -> jax.Array:
    """In a type that kernels have."""
    if is_key(array):
        return jnp.asarray(jax.random.key_data(array) if array.dtype != np.uint32 else array)
    if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        return jnp.asarray(array, jnp.float32)
    if array.dtype not in _dtypes.BY_NUMPY:
        raise TypeError(f"{label} holds {array.dtype} but must hold real numbers or bool")
    return jnp.asarray(array)


def to_result(label: str, value: Any) -> FlatNdarray:
    """Keeps its derivative, or else cuts it if it may have had one."""
    if isinstance(value, Field):
        return (
            value if isinstance(value, FlatNdarray) and value._plane is _core.Plane.primal else _arrays.copy_of(value)
        )
    if isinstance(value, Matrix):
        return _from_numbers(label, value._shape, list(leaves(value)))
    if isinstance(value, TrackedArray):
        return _from_numbers(label, value.shape, list(leaves(value)))
    if not is_array(value):
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{label} is of type {type(value).__name__} but must be a field, an array or a number")
        return _from_numbers(label, (), [value])
    values = np.asarray(value)
    if values.dtype not in _dtypes.BY_NUMPY or values.size == 0:
        raise TypeError(f"{label} is {Spec(values.shape, values.dtype)} but must hold one real number or more")
    return _judged(label, _arrays.array_of(values), [value if isinstance(value, np.generic) else values])


def _from_numbers(label: str, shape: tuple[int, ...], entries: list[Any]) -> FlatNdarray:
    array = _arrays.array_of(np.reshape([value_of(entry) for entry in entries], shape))
    for index, entry in zip(np.ndindex(shape), entries, strict=True):
        if is_live(entry):
            array._storage.add_gradient()
            array[index] = entry
    return _judged(label, array, entries)


def _judged(label: str, array: FlatNdarray, parts: list[Any]) -> FlatNdarray:
    runtime = _state.context().runtime
    if runtime.suspicion is None or not runtime.tracks:
        return array
    plain = (part for part in parts if isinstance(part, float | np.floating | np.ndarray))
    if _arrays.holds_floats(array) and not all(map(runtime.suspicion.is_known, plain)):
        cure = "Return a field, an ndarray or a tracked number itself, or field.to_jax()."
        runtime.cut_array(array._storage.core, f"{runtime.suspicion.accuse(f'a plain value, {label},')}\n{cure}")
    return array


def to_values(label: str, array: FlatNdarray, spec: Spec) -> Values:
    values = array._copy_out()
    with np.errstate(over="ignore"):
        converted = values.astype(spec.dtype, copy=False)
    if not spec.is_float and converted is not values and not np.array_equal(converted, values):
        raise _core.InvalidArgument(f"{label} has integers that {spec.dtype} cannot hold; turn on jax_enable_x64")
    return converted
