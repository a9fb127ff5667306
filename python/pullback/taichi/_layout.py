"""Declaring fields, and giving them a shape through `ti.root`."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from pullback._core import InvalidArgument, Plane
from pullback.taichi import _dtypes, _state
from pullback.taichi._errors import missing_attribute, unsupported
from pullback.taichi._field import Field, MatrixField, ScalarField, Storage


@dataclasses.dataclass(frozen=True)
class Axis:
    number: int


def axes(*numbers: int) -> list[Axis]:
    """Axes by number: `ti.axes(0, 1)` is `ti.ij`."""
    return [Axis(operator.index(number)) for number in numbers]


def _integers(what: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    """A single integer is repeated `count` times."""
    try:
        if hasattr(values, "__len__"):
            integers = tuple(operator.index(value) for value in values)
        else:
            integers = (operator.index(values),) * (1 if count is None else count)
    except TypeError:
        raise TypeError(f"{what} is {values!r} but must be an integer or a sequence of integers") from None
    if count is not None and len(integers) != count:
        raise InvalidArgument(f"{what} is {values!r} but must have one entry for each of the {count} axes")
    if any(abs(integer) >= 2**31 for integer in integers):
        raise InvalidArgument(f"{what} is {values!r} but each entry must be below 2^31")
    return integers


class SNode:
    """A nest of dense levels. Index order follows the axis letters; memory order follows the nesting."""

    def __init__(self, levels: Sequence[tuple[int, int]] = ()) -> None:
        self._levels = tuple(levels)

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
            raise TypeError(f"axes is {axes!r} but must be axes such as ti.i or ti.ij")
        lengths = _integers("dimensions", dimensions, len(axes))
        if any(length < 1 for length in lengths):
            raise InvalidArgument(f"dimensions is {dimensions!r} but each must be at least 1")
        return SNode([*self._levels, *zip((axis.number for axis in axes), lengths, strict=True)])

    @property
    def shape(self) -> tuple[int, ...]:
        numbers = sorted({number for number, _ in self._levels})
        return tuple(math.prod(length for axis, length in self._levels if axis == number) for number in numbers)

    def place(self, *fields: Field | Sequence[Field], offset: Any = None) -> SNode:
        """Gives the fields this shape. Placing `x.grad` gives `x` a gradient."""
        outermost_first = list(dict.fromkeys(number for number, _ in self._levels))
        nesting = [sorted(outermost_first).index(number) for number in outermost_first]
        first = _integers("offset", 0 if offset is None else offset, len(nesting))
        for field in fields:
            if isinstance(field, list | tuple):
                self.place(*field, offset=offset)
            elif not isinstance(field, Field):
                raise TypeError(f"place takes fields but got {field!r}")
            elif field._plane is Plane.gradient:
                field._storage.add_gradient()
            else:
                field._storage.place(_integers("shape", self.shape), first, nesting)
        return self

    def lazy_grad(self) -> None:
        """Gives a gradient to each float field placed since the last launch or element access."""
        for storage in _state.session().newly_placed:
            if _dtypes.is_float(storage.dtype._core):
                storage.add_gradient()

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("pointer", "bitmasked", "dynamic", "hash", "quant_array"):
            unsupported(f"sparse or quantised nodes ({name})", "use dense")
        raise missing_attribute("SNode", name)


root = SNode()


def _declare(
    element_shape: tuple[int, ...],
    dtype: object,
    shape: Any = None,
    *,
    name: str = "",
    offset: Any = None,
    needs_grad: bool = False,
    **others: Any,
) -> Storage:
    for option, value in others.items():
        if value:
            unsupported(f"the field option {option}=")
    resolved = _dtypes.resolve(dtype)
    if needs_grad and not _dtypes.is_float(resolved._core):
        raise InvalidArgument(f"needs_grad is set but dtype is {resolved}; only a float field can have a gradient")
    storage = Storage(resolved, element_shape, str(name), bool(needs_grad))
    if shape is not None:
        lengths = _integers("shape", shape)
        first = _integers("offset", 0 if offset is None else offset, len(lengths))
        storage.place(lengths, first, list(range(len(lengths))))
    elif offset is not None:
        raise InvalidArgument("offset is given without shape; pass it to place() instead")
    return storage


def field(dtype: object, shape: Any = None, **options: Any) -> ScalarField:
    """A field of scalars. Without `shape` it must be placed with `ti.root` before use.

    Options: `needs_grad`, `offset` (the first index of each axis) and `name` (for messages).
    """
    return ScalarField(_declare((), dtype, shape, **options))


def declare_matrix_field(element_shape: tuple[int, ...], dtype: object, shape: Any, **options: Any) -> MatrixField:
    lengths = _integers("the size of an element", element_shape)
    if any(length < 1 for length in lengths):
        raise InvalidArgument(f"the size of an element is {element_shape} but must be at least 1")
    return MatrixField(_declare(lengths, dtype, shape, **options))
