"""The shapes of vectors and matrices, and the ways to pick entries from them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from pullback._core import InvalidArgument
from pullback.taichi._base import _state
from pullback.taichi._base._limits import MAX_ENTRIES
from pullback.taichi._values import _dtypes, _scalars

_COMPONENT_NAMES = ("xyzw", "rgba", "stpq")


@functools.lru_cache(maxsize=1024)
def swizzle(name: str) -> list[int] | None:
    """The components that an attribute such as `x` or `zyx` names."""
    for letters in _COMPONENT_NAMES:
        if len(name) <= len(letters) and all(letter in letters for letter in name):
            return [letters.index(letter) for letter in name]
    return None


def describe_shape(shape: tuple[object, ...]) -> str:
    if not shape:
        return "a scalar"
    return f"a vector of {shape[0]}" if len(shape) == 1 else f"a {shape[0]} x {shape[1]} matrix"


def require_small(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_ENTRIES or max(shape) > MAX_ENTRIES:
        raise InvalidArgument(f"{describe_shape(shape)} has more than {MAX_ENTRIES} entries, the limit; use a field")
    return shape


def flat_index(shape: tuple[int, ...], key: Any) -> Any:
    """The position of an entry in row-major order. Run-time indices give a run-time position."""
    # Scripts make thousands of these accesses from Python, so the plain cases come first.
    if type(key) is int:
        if len(shape) == 1 and 0 <= key < shape[0]:
            return key
    elif type(key) is tuple and len(key) == len(shape) == 2 and type(key[0]) is type(key[1]) is int:
        if 0 <= key[0] < shape[0] and 0 <= key[1] < shape[1]:
            return key[0] * shape[1] + key[1]
    indices = key if isinstance(key, tuple) else (key,)
    if len(indices) == 1 and shape[1:] == (1,):
        indices += (0,)
    if len(indices) != len(shape):
        raise IndexError(f"{describe_shape(shape)} takes {len(shape)} indices but got {len(indices)}")
    position: Any = 0
    for index, length in zip(indices, shape, strict=True):
        if isinstance(index, _scalars.Expr):
            if _dtypes.is_float(index.value.type):
                raise TypeError(f"an index of {describe_shape(shape)} is a float but must be an integer")
        elif -length <= operator.index(index) < 0 and _state.current.build is None:
            index += length
        elif not 0 <= index < length:
            raise IndexError(f"index {index} is out of range for {describe_shape(shape)}")
        position = position * length + index
    return position


def slice_keys(shape: tuple[int, ...], key: Any) -> tuple[tuple[int, ...], list[Any]] | None:
    """If `key` has slices, the shape that it picks and the key of each entry."""
    parts = key if isinstance(key, tuple) else (key,)
    if len(parts) != len(shape) or slice not in map(type, parts):
        return None
    axes = [range(n)[part] if isinstance(part, slice) else [part] for part, n in zip(parts, shape, strict=True)]
    if not all(axes):
        raise IndexError(f"the slice of {describe_shape(shape)} is empty")
    return tuple(len(axis) for axis in axes if isinstance(axis, range)), list(itertools.product(*axes))
