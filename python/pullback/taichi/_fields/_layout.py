"""Giving fields a shape through `ti.root`."""

from __future__ import annotations

import dataclasses
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

from pullback._core import InvalidArgument, Plane
from pullback.taichi._base import _state
from pullback.taichi._base._errors import missing_attribute, unsupported
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._storage import Storage
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._values import _dtypes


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

    def __init__(self, parent: SNode | None = None, levels: Sequence[tuple[int, int]] = ()) -> None:
        self._parent = parent
        self._levels: tuple[tuple[int, int], ...] = (*(parent._levels if parent else ()), *levels)
        self._placed: weakref.WeakSet[Storage] = weakref.WeakSet()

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

    def _leaf(self) -> SNode:
        return SNode(self)

    def _nesting(self) -> list[int]:
        outermost_first = list(dict.fromkeys(number for number, _ in self._levels))
        return [sorted(outermost_first).index(number) for number in outermost_first]

    def _storages(self) -> weakref.WeakSet[Storage]:
        """What is placed here or below. `ti.root` starts afresh after each launch or element access."""
        return _state.context().newly_placed if self is root else self._placed

    def _note(self, storage: Storage) -> None:
        self._storages().add(storage)
        if self._parent is not None:
            self._parent._note(storage)

    def place(self, *fields: Any, offset: Any = None) -> SNode:
        """Gives the fields this shape. Placing `x.grad` or `x.dual` gives `x` both."""
        first = integers("offset", 0 if offset is None else offset, len(integers("shape", self.shape)))
        for field in fields:
            if isinstance(field, list | tuple | StructField):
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
        for storage in list(self._storages()):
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
        for storage in list(self._placed):
            if storage._core is not None:
                storage.context.forget_instances(storage._core)
            storage.release()
        self._placed.clear()
