"""What kernels do with sparse nodes."""

from __future__ import annotations

from typing import Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._fields._field import flatten_indices
from pullback.taichi._fields._layout import SNode, root
from pullback.taichi._fields._lists import append_to
from pullback.taichi._fields._struct_field import FIELDS
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._matrix import Vector
from pullback.taichi._values._scalars import Expr, lower


def _node_of(operation: str, owner: object) -> SNode:
    """A field stands for its leaf."""
    if isinstance(owner, FIELDS):
        return owner.snode
    if not isinstance(owner, SNode):
        raise TypeError(f"{operation} takes a node, such as x.parent(), but got {_scalars.describe(owner)}")
    return owner


def _sparse_node(operation: str, owner: object) -> SNode:
    node = _node_of(operation, owner)
    node = node._parent if node._offset is not None and node._parent is not None else node
    if node._gate is None:
        raise TypeError(f"{operation} needs a pointer, bitmasked or dynamic node, or one below that, but got {node!r}")
    return node


def _cell(operation: str, owner: object, indices: Any) -> tuple[_core.SparseNode, list[_core.Value]]:
    """A node's own indices count from zero, but those of a field have its offset."""
    coordinates = flatten_indices(indices)
    for axis, first in zip(range(len(coordinates)), _node_of(operation, owner)._offset or (), strict=False):
        coordinates[axis] = coordinates[axis] - first
    return _sparse_node(operation, owner)._core_node(), [lower(index) for index in coordinates]


def is_active(node: SNode, indices: Any) -> Expr:
    """Whether that cell of a sparse node is active."""
    return Expr(_state.build().sparse.is_active(*_cell("is_active", node, indices)))


def activate(node: SNode, indices: Any) -> None:
    """Activates that cell of a sparse node and those above it, as a write to a field there would."""
    _state.build().sparse.activate(*_cell("activate", node, indices))


def deactivate(node: SNode, indices: Any) -> None:
    """Deactivates a cell, or empties a list, and zeroes all that is below it."""
    _state.build().sparse.deactivate(*_cell("deactivate", node, indices))


def length(node: SNode, indices: Any) -> Expr:
    """The length of that list of a dynamic node."""
    return Expr(_state.build().sparse.length(*_cell("length", node, indices)))


def append(node: SNode, indices: Any, val: Any) -> Expr:
    """Adds an element to that list of a dynamic node, and gives its index. `val` has the numbers for all its fields."""
    fields = node._leaves() if isinstance(node, FIELDS) else _node_of("append", node)._fields()
    return append_to(*_cell("append", node, indices), fields, val)


def no_activate(*args: Any) -> None:
    """In all of this kernel, writes to inactive cells at or below these nodes, or of these fields, are dropped."""
    for owner in args:
        node = _node_of("no_activate", owner)
        if node._gate is not None:
            _state.build().sparse.never_activate(_sparse_node("no_activate", node)._core_node())


def rescale_index(a: Any, b: Any, I: Any) -> Any:  # noqa: E741
    """Turns an index of the field or node `a` into that of the cell of `b` which is at the same place."""
    indices = flatten_indices(I)
    shapes = [_node_of("rescale_index", each).shape for each in (a, b)]
    for axis, (ours, theirs) in zip(range(len(indices)), zip(*shapes, strict=False), strict=False):
        index = _scalars.convert(indices[axis], _dtypes.i32)
        indices[axis] = index // (ours // theirs) if ours > theirs else index * (theirs // ours)
    return Vector(indices)


def deactivate_all_snodes() -> None:
    """Empties every sparse node, also those of a `FieldsBuilder`."""
    for node in list(_state.context().nodes):
        if node._gate is node and (node._parent or root)._gate is None:
            node.deactivate_all()
