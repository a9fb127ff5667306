"""One list of a dynamic node, as `x[i]` names it in a kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pullback import _core
from pullback.taichi._base import _state
from pullback.taichi._values import _references, _scalars, _structs
from pullback.taichi._values._scalars import Expr, lower

if TYPE_CHECKING:
    from pullback.taichi._fields._field import Field


def append_to(node: _core.SparseNode, which: list[_core.Value], fields: Sequence[Field], value: Any) -> Expr:
    places = [field._place(k) for field in fields for k in range(field._width)]
    types = [field.dtype._core for field in fields for _ in range(field._width)]
    numbers = list(_structs.scalars_in(value))
    if len(numbers) == 1 and len(fields) == 1:
        numbers *= len(places)
    if len(numbers) != len(places):
        raise ValueError(f"append got {len(numbers)} numbers but an element of the list has {len(places)}")
    values = [_references.scalar_for(number, target) for number, target in zip(numbers, types, strict=True)]
    return Expr(_state.build().sparse.append(node, which, places, values))


@dataclasses.dataclass
class List:
    node: _core.SparseNode
    which: list[_core.Value]
    fields: Sequence[Field]

    @staticmethod
    def at(fields: Sequence[Field], indices: Sequence[Any]) -> List | None:
        """None unless the fields are on a dynamic node and `indices` lacks only its axis."""
        storage = fields[0]._storage
        if storage.sparse is None or storage.node is None or (axis := storage.node._list_axis) is None:
            return None
        if len(indices) != len(storage.offset) - 1:
            return None
        firsts = storage.offset[:axis] + storage.offset[axis + 1 :]
        which = [lower(_scalars.binary("sub", index, first)) for index, first in zip(indices, firsts, strict=True)]
        return List(storage.node._core_node(), which, fields)

    def __repr__(self) -> str:
        return f"a list of {self.fields[0]!r}, which takes one more index"

    def append(self, val: Any) -> Expr:
        return append_to(self.node, self.which, self.fields, val)

    def length(self) -> Expr:
        return Expr(_state.build().sparse.length(self.node, self.which))

    def deactivate(self) -> None:
        _state.build().sparse.deactivate(self.node, self.which)


class SingleList:
    """For a field that may be the one list of a dynamic node at the top of its tree."""

    def _leaves(self) -> list[Field]:
        raise NotImplementedError

    def _list(self, method: str) -> List:
        _state.build()
        found = List.at(self._leaves(), ())
        if found is None:
            raise TypeError(f"{self!r}.{method}() needs a field that is one list; for several, write x[i].{method}()")
        return found

    def append(self, val: Any) -> Expr:
        """In a kernel, adds an element to the end of the list and gives its index."""
        return self._list("append").append(val)

    def length(self) -> Expr:
        """In a kernel, the length of the list."""
        return self._list("length").length()

    def deactivate(self) -> None:
        """In a kernel, empties the list."""
        self._list("deactivate").deactivate()
