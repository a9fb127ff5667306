"""Giving fields a shape through `ti.root`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from pullback import _core
from pullback._core import InvalidArgument, NodeKind, Plane
from pullback.taichi._base import _state
from pullback.taichi._base._errors import missing_attribute, unsupported
from pullback.taichi._fields._field import Field, MatrixField, ScalarField
from pullback.taichi._fields._storage import Storage
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._values import _dtypes
from pullback.taichi._values._scalars import Expr, binary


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


def _levels_of(axes: Sequence[Axis], dimensions: Any) -> list[tuple[int, int]]:
    if not isinstance(axes, list | tuple) or not all(isinstance(axis, Axis) for axis in axes):
        raise TypeError(f"axes is {axes!r} but must be axes such as ti.i or ti.ij")
    repeated = isinstance(dimensions, list | tuple) and len(dimensions) == 1
    lengths = integers("dimensions", dimensions[0] if repeated else dimensions, len(axes))
    if any(length < 1 for length in lengths):
        raise InvalidArgument(f"dimensions is {dimensions!r} but each must be at least 1")
    return list(zip((axis.number for axis in axes), lengths, strict=True))


class SNode:
    """A level of a layout. Index order follows the axis letters; memory order follows the nesting."""

    def __init__(
        self,
        parent: SNode | None = None,
        levels: Sequence[tuple[int, int]] = (),
        kind: NodeKind = NodeKind.dense,
        chunk: int = 0,
    ) -> None:
        self._parent, self._kind, self._chunk = parent, kind, chunk
        self._levels: tuple[tuple[int, int], ...] = (*(parent._levels if parent else ()), *levels)
        # The nearest node at or above it that is not dense.
        self._gate: SNode | None = self if kind is not NodeKind.dense else parent._gate if parent else None
        # Only the leaf that stands for a field has one.
        self._offset: tuple[int, ...] | None = None
        self._placed: weakref.WeakSet[Storage] = weakref.WeakSet()
        # What is placed on this very node, in order, if it is sparse or a leaf.
        self._members: list[weakref.ref[Storage]] = []
        # The fields whose gradients alone are placed at or below it.
        self._lodgers: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._core: _core.SparseNode | None = None
        self._is_gone = False
        if self._gate is not None and (levels or kind is not NodeKind.dense):
            self._core_node()

    def _own_levels(self) -> tuple[tuple[int, int], ...]:
        return self._levels[len(self._parent._levels) if self._parent else 0 :]

    def _ancestry(self) -> Iterator[SNode]:
        node: SNode | None = self
        while node is not None:
            yield node
            node = node._parent

    def _core_node(self) -> _core.SparseNode:
        """A dense node gets one when a sparse node is put below it."""
        if self._is_gone and self._gate is not None:
            raise _core.Error(f"{self!r} is gone, since its tree was destroyed or ti.init was called; create it again")
        if self._core is None:
            context, levels = _state.context(), self._own_levels()
            above = self._parent._core_node() if self._parent else _core.SparseNode()
            numbers, lengths = [number for number, _ in levels], [length for _, length in levels]
            self._core = above.add_child(context.runtime, self._kind, numbers, lengths, self._chunk)
            context.nodes.add(self)
            self._forget_deactivations()
        return self._core

    def _forget_deactivations(self) -> None:
        """A kernel that deactivates a cell zeroes the fields that were below it when it was compiled."""
        for node in self._ancestry():
            if node._core is not None and node._core.activity is not None:
                _state.context().forget_instances(node._core.activity.memory)

    def _release(self) -> None:
        self._core, self._is_gone = None, True

    def _child(self, axes: Sequence[Axis], dimensions: Any, kind: NodeKind, chunk: int = 0) -> SNode:
        if _state.current.build is not None:
            raise InvalidArgument("a node cannot be created inside a kernel")
        return SNode(self, _levels_of(axes, dimensions), kind, chunk)

    def dense(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        """A level whose cells all exist."""
        return self._child(axes, dimensions, NodeKind.dense)

    def pointer(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        """A level whose cells are active once something below them is written. Only those take memory."""
        return self._child(axes, dimensions, NodeKind.pointer)

    def bitmasked(self, axes: Sequence[Axis], dimensions: Any) -> SNode:
        """A level whose cells are active once something below them is written. All take memory."""
        return self._child(axes, dimensions, NodeKind.bitmasked)

    def dynamic(self, axis: Sequence[Axis], dimension: int, chunk_size: int | None = None) -> SNode:
        """Lists of up to `dimension` elements. `chunk_size` is a hint for how many get memory at a time."""
        (chunk,) = integers("chunk_size", 2**31 - 1 if chunk_size is None else chunk_size, 1)
        if chunk < 1:
            raise InvalidArgument(f"chunk_size is {chunk_size!r} but must be at least 1")
        return self._child(axis, dimension, NodeKind.dynamic, chunk)

    def deactivate_all(self) -> None:
        """Empties the sparse nodes at and below this one. Outside a tape, that clears their fields' gradients too."""
        if _state.current.build is not None:
            unsupported("deactivate_all inside a kernel", "loop over the node, and call ti.deactivate")
        context = _state.context()
        if self._core is not None or self._gate is not None:
            self._core_node().deactivate_all(context.runtime)
        for storage in list(self._lodgers):
            if storage._core is not None and not context.runtime.region:
                storage.elements(Plane.gradient, -1).fill([0] * math.prod(storage.element_shape))

    @property
    def _list_axis(self) -> int | None:
        if self._kind is not NodeKind.dynamic:
            return None
        return sorted({number for number, _ in self._levels}).index(self._levels[-1][0])

    def _fields(self) -> list[Field]:
        storages = [storage for member in self._members if (storage := member()) is not None]
        return [(MatrixField if storage.element_shape else ScalarField)(storage) for storage in storages]

    def _begin_for(self, serial: bool) -> list[Any]:
        """Over its active cells, until `end_for`."""
        node = self if self._offset is None or self._parent is None else self._parent
        coordinates = _state.build().sparse.begin_for(node._core_node(), serial)
        return [
            binary("add", Expr(each), first)
            for each, first in zip(coordinates, self._offset or itertools.repeat(0), strict=False)
        ]

    def __repr__(self) -> str:
        return "ti.root" if self is root else f"a {self._kind.name} node of shape {self.shape}"

    @property
    def shape(self) -> tuple[int, ...]:
        numbers = sorted({number for number, _ in self._levels})
        return tuple(math.prod(length for axis, length in self._levels if axis == number) for number in numbers)

    def parent(self, n: int = 1) -> SNode | None:
        """The nth node above this one, if there is one."""
        if n == 0:
            return self
        return None if self._parent is None else self._parent.parent(n - 1)

    def _leaf(self, storage: Storage) -> SNode:
        leaf = SNode(self)
        leaf._offset, leaf._members = storage.offset, [weakref.ref(storage)]
        return leaf

    @property
    def ptr(self) -> Any:
        """What libraries ask of Taichi's own node for a field."""
        has_gradient = self._offset is not None and any(field._storage.needs_grad for field in self._fields())
        return types.SimpleNamespace(has_adjoint=lambda: has_gradient, offset=list(self._offset or ()))

    def _allocate(self, storage: Storage, offset: tuple[int, ...]) -> _core.SparseField:
        components, runtime = math.prod(storage.element_shape), storage.context.runtime
        field = self._core_node().place(runtime, storage.name, storage.dtype._core, offset, components)
        self._members = [*(member for member in self._members if member() is not None), weakref.ref(storage)]
        self._forget_deactivations()
        return field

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
                self._lodge(field)
            else:
                field._storage.place(self, first)
                self._note(field._storage)
        return self

    def _lodge(self, derivative: Field) -> None:
        """A gradient always lies with its field. But to empty the tree where it was meant to be should clear it."""
        home = derivative._storage.node
        if (
            self._gate is not None
            and derivative._plane is Plane.gradient
            and (home is None or home._gate is not self._gate)
        ):
            for node in self._ancestry():
                node._lodgers.add(derivative._storage.whole)
                if node._gate is None:
                    break

    def lazy_grad(self) -> None:
        """Gives a gradient and a dual to each float field that is placed here or below so far."""
        for storage in list(self._storages()):
            if _dtypes.is_float(storage.dtype._core):
                storage.add_gradient()

    lazy_dual = lazy_grad

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("hash", "quant_array"):
            unsupported(f"{name} nodes", "use pointer" if name == "hash" else "use dense, with a small integer type")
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

    def _child(self, axes: Sequence[Axis], dimensions: Any, kind: NodeKind, chunk: int = 0) -> SNode:
        self._require_open()
        return super()._child(axes, dimensions, kind, chunk)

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
        for node in [node for node in _state.context().nodes if self in node._ancestry()]:
            node._forget_deactivations()
            node._release()
