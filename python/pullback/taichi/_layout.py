"""Declaring fields, and giving them a shape through `ti.root`."""

from __future__ import annotations

import dataclasses
import enum
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

from pullback._core import InvalidArgument, Plane
from pullback.taichi import _dtypes, _state
from pullback.taichi._annotations import StructType, split_element_type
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


Layout = enum.Enum("Layout", "AOS SOA")
Layout.__doc__ = "Accepted and ignored: each component of a field always has a plane of its own."


class SNode:
    """A nest of dense levels. Index order follows the axis letters; memory order follows the nesting."""

    def __init__(self, parent: SNode | None = None, levels: Sequence[tuple[int, int]] = ()) -> None:
        self._parent = parent
        self._levels: tuple[tuple[int, int], ...] = (*(parent._levels if parent else ()), *levels)
        self._placed: list[Storage] = []

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
            raise TypeError(f"axes is {axes!r} but must be axes such as ti.i or ti.ij")
        repeated = isinstance(dimensions, list | tuple) and len(dimensions) == 1
        lengths = integers("dimensions", dimensions[0] if repeated else dimensions, len(axes))
        if any(length < 1 for length in lengths):
            raise InvalidArgument(f"dimensions is {dimensions!r} but each must be at least 1")
        return SNode(self, list(zip((axis.number for axis in axes), lengths, strict=True)))

    @property
    def shape(self) -> tuple[int, ...]:
        numbers = sorted({number for number, _ in self._levels})
        return tuple(math.prod(length for axis, length in self._levels if axis == number) for number in numbers)

    def parent(self, n: int = 1) -> SNode | None:
        """The nth node above this one, if there is one."""
        if n == 0:
            return self
        return None if self._parent is None else self._parent.parent(n - 1)

    def _nesting(self) -> list[int]:
        outermost_first = list(dict.fromkeys(number for number, _ in self._levels))
        return [sorted(outermost_first).index(number) for number in outermost_first]

    def _storages(self) -> list[Storage]:
        """What is placed here or below. `ti.root` starts afresh after each launch or element access."""
        return _state.context().newly_placed if self is root else self._placed

    def _note(self, storage: Storage) -> None:
        self._storages().append(storage)
        if self._parent is not None:
            self._parent._note(storage)

    def place(self, *fields: Any, offset: Any = None) -> SNode:
        """Gives the fields this shape. Placing `x.grad` or `x.dual` gives `x` both."""
        first = integers("offset", 0 if offset is None else offset, len(integers("shape", self.shape)))
        for field in fields:
            if isinstance(field, list | tuple) or hasattr(type(field), "_leaves"):
                self.place(*(field if isinstance(field, list | tuple) else field._leaves()), offset=offset)
            elif not isinstance(field, Field):
                raise TypeError(f"place takes fields but got {field!r}")
            elif field._plane is not Plane.primal:
                if field._storage.shape not in (None, self.shape):
                    raise InvalidArgument(
                        f"a gradient is placed with shape {self.shape} but its field has {field.shape}"
                    )
                field._storage.add_gradient()
            else:
                field._storage.place(self, first)
                self._note(field._storage)
        return self

    def lazy_grad(self) -> None:
        """Gives a gradient and a dual to each float field that is placed here or below so far."""
        for storage in self._storages():
            if _dtypes.is_float(storage.dtype._core):
                storage.add_gradient()

    lazy_dual = lazy_grad

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("pointer", "bitmasked", "dynamic", "hash", "quant_array"):
            unsupported(f"sparse or quantised nodes ({name})", "use dense")
        raise missing_attribute("SNode", name)


root = SNode()


class FieldsBuilder(SNode):
    """A tree of nodes apart from `ti.root`, whose fields can be freed together."""

    def __init__(self) -> None:
        super().__init__()
        self.finalized = False

    @property
    def empty(self) -> bool:
        return not self._placed

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        self._require_open()
        return super().dense(axes, dimensions)

    def place(self, *fields: Any, offset: Any = None) -> SNode:
        self._require_open()
        return super().place(*fields, offset=offset)

    def _require_open(self) -> None:
        if self.finalized:
            raise InvalidArgument("this FieldsBuilder is finalized; make a new one for more fields")

    def finalize(self, raise_warning: bool = True) -> FieldsBuilder:
        """Ends the tree, and gives what `destroy` is called on."""
        self._require_open()
        self.finalized = True
        return self

    def destroy(self) -> None:
        """Frees its fields."""
        for storage in self._placed:
            if storage._core is not None:
                storage.context.forget_instances(storage._core)
            storage.release()
        self._placed.clear()


def declare(dtype: object, name: str = "", needs_grad: bool = False) -> Storage:
    if _state.current.build is not None:
        raise InvalidArgument("a field or an ndarray cannot be created inside a kernel")
    element_shape, scalar = split_element_type(dtype)
    if needs_grad and not _dtypes.is_float(scalar._core):
        raise InvalidArgument(f"needs_grad is set but dtype is {scalar}; only floats can have a gradient")
    return Storage(scalar, element_shape, str(name), bool(needs_grad))


def _node_for(shape: tuple[int, ...], order: str | None) -> SNode:
    letters = "".join(chr(ord("i") + axis) for axis in range(len(shape)))
    if order is not None and (not isinstance(order, str) or sorted(order) != list(letters)):
        raise InvalidArgument(f"order is {order!r} but must have each letter of {letters!r} once, for shape {shape}")
    numbers = [letters.index(letter) for letter in order or letters]
    return SNode(root, [(number, shape[number]) for number in numbers])


def field(
    dtype: object,
    shape: Any = None,
    order: str | None = None,
    name: str = "",
    offset: Any = None,
    needs_grad: bool = False,
    needs_dual: bool = False,
    layout: Layout = Layout.AOS,
) -> Any:
    """A field of zeros. Without `shape` it must be placed with `ti.root` before use.

    dtype: a scalar, vector, matrix or struct type.
    order: the axes from the outermost in memory to the innermost, such as "ji".
    name: what messages call it. The default is the name that the first kernel uses.
    offset: the first index of each axis.
    needs_grad, needs_dual: either gives it both `.grad` and `.dual`.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is {layout!r} but must be ti.Layout.AOS or ti.Layout.SOA")
    if isinstance(dtype, StructType):
        return dtype.field(shape, order=order, name=name, offset=offset, needs_grad=needs_grad, needs_dual=needs_dual)
    storage = declare(dtype, name, needs_grad or needs_dual)
    made = (MatrixField if storage.element_shape else ScalarField)(storage)
    if shape is not None:
        _node_for(integers("shape", shape), order).place(made, offset=offset)
    elif offset is not None or order is not None:
        raise InvalidArgument(
            "offset is given without shape; pass it to place() instead"
            if order is None
            else "order is given without shape; nest dense nodes in that order instead"
        )
    return made
