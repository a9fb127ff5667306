"""Declaring fields, and giving them a shape through `ti.root`."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from pullback._core import InvalidArgument, Plane
from pullback.taichi import _dtypes, _state
from pullback.taichi._annotations import split_element_type
from pullback.taichi._errors import missing_attribute, unsupported
from pullback.taichi._field import Field, MatrixField, ScalarField, Storage


@dataclasses.dataclass(frozen=True)
class Axis:
    number: int


def axes(*numbers: int) -> list[Axis]:
    """Axes by number: `ti.axes(0, 1)` is `ti.ij`."""
    return [Axis(operator.index(number)) for number in numbers]


def integers(what: str, values: Any, count: int | None = None) -> tuple[int, ...]:
    """A single integer is repeated `count` times."""
    try:
        if hasattr(values, "__len__"):
            found = tuple(operator.index(value) for value in values)
        else:
            found = (operator.index(values),) * (1 if count is None else count)
    except TypeError:
        raise TypeError(f"{what} is {values!r} but must be an integer or a sequence of integers") from None
    if count is not None and len(found) != count:
        raise InvalidArgument(f"{what} is {values!r} but must have one entry for each of the {count} axes")
    if any(abs(integer) >= 2**31 for integer in found):
        raise InvalidArgument(f"{what} is {values!r} but each entry must be below 2^31")
    return found


class SNode:
    """A nest of dense levels. Index order follows the axis letters; memory order follows the nesting."""

    def __init__(self, levels: Sequence[tuple[int, int]] = ()) -> None:
        self._levels = tuple(levels)

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
            raise TypeError(f"axes is {axes!r} but must be axes such as ti.i or ti.ij")
        lengths = integers("dimensions", dimensions, len(axes))
        if any(length < 1 for length in lengths):
            raise InvalidArgument(f"dimensions is {dimensions!r} but each must be at least 1")
        return SNode([*self._levels, *zip((axis.number for axis in axes), lengths, strict=True)])

    @property
    def shape(self) -> tuple[int, ...]:
        numbers = sorted({number for number, _ in self._levels})
        return tuple(math.prod(length for axis, length in self._levels if axis == number) for number in numbers)

    def place(self, *fields: Field | Sequence[Field], offset: Any = None) -> SNode:
        """Gives the fields this shape. Placing `x.grad` or `x.dual` gives `x` both."""
        outermost_first = list(dict.fromkeys(number for number, _ in self._levels))
        nesting = [sorted(outermost_first).index(number) for number in outermost_first]
        first = integers("offset", 0 if offset is None else offset, len(nesting))
        for field in fields:
            if isinstance(field, list | tuple):
                self.place(*field, offset=offset)
            elif not isinstance(field, Field):
                raise TypeError(f"place takes fields but got {field!r}")
            elif field._plane is not Plane.primal:
                if field._storage.shape not in (None, self.shape):
                    raise InvalidArgument(
                        f"a gradient is placed with shape {self.shape} but its field has {field.shape}"
                    )
                field._storage.add_gradient()
            else:
                field._storage.place(integers("shape", self.shape), first, nesting)
        return self

    def lazy_grad(self) -> None:
        """Gives a gradient to each float field placed since the last launch or element access."""
        for storage in _state.context().newly_placed:
            if _dtypes.is_float(storage.dtype._core):
                storage.add_gradient()

    lazy_dual = lazy_grad

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("pointer", "bitmasked", "dynamic", "hash", "quant_array"):
            unsupported(f"sparse or quantised nodes ({name})", "use dense")
        raise missing_attribute("SNode", name)


root = SNode()


def declare(dtype: object, name: str = "", needs_grad: bool = False) -> Storage:
    if _state.current.build is not None:
        raise InvalidArgument("a field or an ndarray cannot be created inside a kernel")
    element_shape, scalar = split_element_type(dtype)
    if needs_grad and not _dtypes.is_float(scalar._core):
        raise InvalidArgument(f"needs_grad is set but dtype is {scalar}; only floats can have a gradient")
    return Storage(scalar, element_shape, str(name), bool(needs_grad))


def field(
    dtype: object,
    shape: Any = None,
    *,
    name: str = "",
    offset: Any = None,
    needs_grad: bool = False,
    needs_dual: bool = False,
    **others: Any,
) -> Field:
    """A field of zeros. Without `shape` it must be placed with `ti.root` before use.

    dtype: a scalar, vector or matrix type.
    name: what messages call it. The default is the name that the first kernel uses.
    offset: the first index of each axis.
    needs_grad, needs_dual: either gives it both `.grad` and `.dual`.
    """
    for option, value in others.items():
        if value or option not in ("order", "layout"):
            unsupported(f"the field option {option}=")
    storage = declare(dtype, name, needs_grad or needs_dual)
    if shape is not None:
        lengths = integers("shape", shape)
        storage.place(lengths, integers("offset", 0 if offset is None else offset, len(lengths)))
    elif offset is not None:
        raise InvalidArgument("offset is given without shape; pass it to place() instead")
    return (MatrixField if storage.element_shape else ScalarField)(storage)
