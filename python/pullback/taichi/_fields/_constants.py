"""`ti.ad.constant`, and the derivatives that custom gradients hide."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pullback.taichi._base import _state
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._tracking._tracked import value_of
from pullback.taichi._tracking._ufuncs import TrackedArray, values_of
from pullback.taichi._values import _scalars, _structs
from pullback.taichi._values._matrix import Matrix


def leaves(value: Any) -> Iterator[Any]:
    """The numbers, arrays and other objects in a nest of containers."""
    if isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    elif isinstance(value, Matrix | _structs.Struct):
        yield from _structs.scalars_in(value)
    else:
        yield from value.flat if isinstance(value, TrackedArray) else [value]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, member) for member in value)
    if type(value) is dict:
        return {key: map_leaves(function, member) for key, member in value.items()}
    if isinstance(value, Matrix | _structs.Struct):
        return _structs.shaped_like(value, map(function, _structs.scalars_in(value)))
    return function(value)


def _without_derivative(value: Any) -> Any:
    if isinstance(value, _scalars.Expr):
        return _scalars.Expr(_state.builder().detach(value.value))
    if isinstance(value, StructField):
        return {name: _without_derivative(member) for name, member in value._members.items()}
    plain: Any
    if isinstance(value, Field):
        plain = value._copy_out()
    elif isinstance(value, np.ndarray):
        plain = values_of(value) if isinstance(value, TrackedArray) else value.copy("K")
    elif isinstance(value, float | np.floating):
        # Another object, since the original is as suspect as before.
        plain = value * 1
    else:
        plain = value.detach() if is_tensor(value) else value_of(value)
    context = _state.context_if_any()
    if context is not None and context.runtime.suspicion is not None:
        context.runtime.suspicion.clear(plain)
    return plain


def constant(value: Any) -> Any:
    """`value` without a derivative, in Python or in a kernel. No gradient flows back through it, and that is no error.

    It may be a number, a vector, a matrix, a struct, an array, a tensor, or a list, tuple or dict of them. A field
    gives a NumPy array.
    """
    return map_leaves(_without_derivative, value)
