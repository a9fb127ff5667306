"""The threads of one block: each `block_dim` consecutive iterations of a parallel loop."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from pullback import _core
from pullback.taichi._base._state import builder
from pullback.taichi._fields import _field, _layout
from pullback.taichi._values import _annotations, _references
from pullback.taichi._values._dtypes import i32
from pullback.taichi._values._intrinsics import cast
from pullback.taichi._values._scalars import Expr, lower

__all__ = [
    "SharedArray",
    "global_thread_idx",
    "mem_sync",
    "sync",
    "sync_all_nonzero",
    "sync_any_nonzero",
    "sync_count_nonzero",
    "thread_idx",
]


def thread_idx() -> Any:
    """The thread's number in its block."""
    return Expr(_core.thread_index(builder()))


def global_thread_idx() -> Any:
    """The thread's number in its loop, from zero, with the last index fastest."""
    return Expr(_core.global_thread_index(builder()))


def sync() -> None:
    """Waits until each thread of the block has come here, or has ended."""
    _core.sync_block(builder())


def mem_sync() -> None:
    """Does nothing, since a block sees its own writes in order."""


def sync_count_nonzero(predicate: Any) -> Any:
    """As `sync`. Gives the number of threads whose predicate is not zero."""
    return Expr(_core.count_in_block(builder(), lower(predicate)))


def sync_any_nonzero(predicate: Any) -> Any:
    """As `sync`. Gives 1 if any thread's predicate is not zero, and else 0."""
    return cast(sync_count_nonzero(predicate) != 0, i32)


def sync_all_nonzero(predicate: Any) -> Any:
    """As `sync`. Gives 1 if no thread's predicate is zero, and else 0."""
    return 1 - sync_any_nonzero(predicate == 0)


@dataclasses.dataclass
class _Entry(_references.Reference):
    array: _core.SharedArray
    position: _core.Value
    component: int
    type: _core.Type

    def load(self) -> Expr:
        return Expr(self.array.load(self.position, self.component))

    def store(self, value: Any) -> None:
        self.array.store(self.position, self.component, _references.scalar_for(value, self.type))

    def update(self, op: str, value: Any) -> Expr:
        return Expr(self.array.update(op, self.position, self.component, _references.scalar_for(value, self.type)))


class SharedArray(_references.Table):
    """An array of scalars, vectors or matrices that the threads of a block share. It starts as zeros."""

    def __init__(self, shape: Any, dtype: object) -> None:
        self.shape = _layout.integers("the shape of a shared array", shape)
        self.dtype = dtype
        self._element_shape, self._scalar = _annotations.split_element_type(dtype)
        self._array = _core.SharedArray(builder(), self._scalar._core, self.shape, math.prod(self._element_shape))

    def __repr__(self) -> str:
        return f"a shared array of shape {self.shape}"

    def _reference(self, key: Any) -> _references.Reference:
        position = self._array.locate([lower(index) for index in _field.flatten_indices(key)])
        entries: list[_references.Reference] = [
            _Entry(self._array, position, k, self._scalar._core) for k in range(math.prod(self._element_shape))
        ]
        return _references.Tensor(self._element_shape, entries) if self._element_shape else entries[0]
