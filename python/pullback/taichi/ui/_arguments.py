"""Checked copies of what a program passes to be drawn."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from pullback._core import InvalidArgument
from pullback.taichi._base._external_arrays import is_tensor
from pullback.taichi._display._images import Pixels
from pullback.taichi._fields._field import Field
from pullback.taichi._tracking._tracked import value_of


def copy_of(name: str, value: Any) -> Pixels:
    """No tape hears of this. Its numbers can come back only in a frame, and reading that is what counts as a loss."""
    if isinstance(value, Field):
        return value._copy_out()
    if is_tensor(value):
        tensor = value.detach().cpu()
        value = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    with contextlib.suppress(TypeError, ValueError):
        array = np.array(value)
        if array.dtype == object:
            array = np.array([float(value_of(entry)) for entry in array.flat]).reshape(array.shape)
        if array.dtype.kind in "fiub":
            return array
    raise InvalidArgument(f"{name} is of type {type(value).__name__} but must be a field, array or tensor of numbers")


def floats(array: Pixels) -> Pixels:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def number(name: str, value: Any) -> float:
    if hasattr(value, "__float__"):
        with contextlib.suppress(TypeError, ValueError):
            return float(value.detach() if is_tensor(value) else value_of(value))
    raise InvalidArgument(f"{name} is {value!r} but must be a number")


def numbers(name: str, value: Any, lengths: tuple[int, ...] = (3,)) -> list[float]:
    with contextlib.suppress(TypeError):
        if len(value) in lengths:
            return [number(f"{name}[{k}]", entry) for k, entry in enumerate(value)]
    raise InvalidArgument(f"{name} is {value!r} but must be {' or '.join(map(str, lengths))} numbers")


def colour(name: str, value: Any) -> list[float]:
    """With its opacity."""
    return [*numbers(name, value, (3, 4)), 1.0][:4]


def natural(name: str, value: Any) -> int:
    amount = number(name, value)
    if not (amount >= 0 and amount.is_integer()):
        raise InvalidArgument(f"{name} is {value!r} but must be an integer that is not negative")
    return int(amount)


def span(kind: str, offset: Any, count: Any) -> slice:
    """From arguments such as `index_offset` and `index_count`."""
    start = natural(f"{kind}_offset", offset)
    return slice(start, None if count is None else start + natural(f"{kind}_count", count))


def rows(name: str, value: Any, *shapes: tuple[int, ...]) -> Pixels:
    """A list of elements of one of these shapes, from an array with any number of axes before those."""
    array = copy_of(name, value)
    for shape in shapes:
        leading = array.ndim - len(shape)
        if leading > 0 and array.shape[leading:] == shape:
            return array.reshape(math.prod(array.shape[:leading]), *shape)
    expected = " or ".join(f"({', '.join(map(str, ('n', *shape)))})" for shape in shapes)
    raise InvalidArgument(f"{name} has shape {array.shape} but must be {expected}")


def points(name: str, value: Any) -> Pixels:
    """In space. Those of the plane get a z of zero."""
    array = floats(rows(name, value, (2,), (3,)))
    return array if array.shape[1] == 3 else np.pad(array, ((0, 0), (0, 1)))


def per_vertex(name: str, value: Any, count: int, *shapes: tuple[int, ...]) -> Pixels:
    array = rows(name, value, *shapes)
    if len(array) < count:
        raise InvalidArgument(f"{name} has {len(array)} entries but must have one for each of the {count} vertices")
    return array[:count]


def colours(color: Any, per_vertex_color: Any, count: int) -> Pixels:
    """A row of four for each vertex."""
    if per_vertex_color is None:
        return np.broadcast_to(np.array(colour("color", color), np.float32), (count, 4))
    given = per_vertex("per_vertex_color", per_vertex_color, count, (3,), (4,))
    rgba = np.ones((count, 4), np.float32)
    rgba[:, : given.shape[1]] = given / 255 if given.dtype == np.uint8 else floats(given)
    return rgba


def radii(radius: Any, per_vertex_radius: Any, count: int) -> Pixels:
    if per_vertex_radius is None:
        return np.broadcast_to(floats(np.array([number("radius", radius)])), count)
    return floats(per_vertex("per_vertex_radius", per_vertex_radius, count, ()))


def elements(
    indices: Any, corners: int, count: int, vertex_span: slice = slice(0, None), index_span: slice = slice(None)
) -> Pixels:
    """The vertices of each line or triangle. With indices, the first vertex of the span is added to each."""
    if indices is None:
        chosen = np.arange(count)[vertex_span]
    else:
        given = copy_of("indices", indices).ravel()[index_span]
        if given.dtype.kind not in "iu" and not np.array_equal(given, np.floor(given)):
            raise InvalidArgument(f"indices has type {given.dtype} but must hold integers")
        first = vertex_span.start
        for extreme in (given.min().item(), given.max().item()) if given.size else ():
            if not 0 <= extreme + first < count:
                shift = f", to which vertex_offset adds {first}," if first else ""
                raise InvalidArgument(f"indices has {extreme}{shift} but there are {count} vertices")
        chosen = given.astype(np.int64) + first
    return chosen[: len(chosen) - len(chosen) % corners].astype(np.int32).reshape(-1, corners)
