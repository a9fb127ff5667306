"""What `ti.init` sets up, and the kernel that is being built."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from pullback import _core

if TYPE_CHECKING:
    from pullback.taichi._field import Storage
    from pullback.taichi._kernel import Instance


@dataclasses.dataclass(eq=False)
class Context:
    """Everything between one `ti.init` and the next."""

    runtime: _core.Runtime
    default_float: _core.Type
    default_integer: _core.Type
    retain_grad: bool
    debug: bool
    storages: weakref.WeakSet[Storage] = dataclasses.field(default_factory=weakref.WeakSet)
    # Placed since the last launch or element access: what `lazy_grad` applies to.
    newly_placed: list[Storage] = dataclasses.field(default_factory=list)
    instances: dict[Hashable, Instance] = dataclasses.field(default_factory=dict)
    # The NumPy arrays that the open tape has met, since it must know each as one field.
    borrowed: dict[Hashable, _core.Field] = dataclasses.field(default_factory=dict)


_context: Context | None = None


def context() -> Context:
    if _context is None:
        raise _core.Error("Pullback is not initialised; call ti.init() first")
    return _context


def replace_context(new: Context | None) -> None:
    global _context
    if current.build is not None:
        raise _core.Error("ti.init and ti.reset cannot be called inside a kernel")
    if _context is not None:
        for storage in _context.storages:
            storage.release()
        _context.instances.clear()
        _context.borrowed.clear()
    _context = new


@dataclasses.dataclass
class Build:
    """One kernel instance under construction."""

    builder: _core.Builder
    buffers: dict[_core.Field, int] = dataclasses.field(default_factory=dict)
    position: tuple[str, int] = ("", 0)
    # In order and without repeats, which unrolling would give. Each is a message, a file and a line.
    warnings: dict[tuple[str, str, int], None] = dataclasses.field(default_factory=dict)
    # A token for each reason why the current code may not run exactly once: a branch, a loop or an earlier jump.
    doubts: tuple[object, ...] = ()
    # A token for the loop around the current code whose iterations run at the same time, if there is one.
    parallel_loop: object = None
    next_loop_is_serial: bool = False
    inlining_depth: int = 0
    real_func_depth: int = 0
    static_depth: int = 0
    unrolled_trips: int = 0

    def buffer(self, field: _core.Field) -> int:
        if field not in self.buffers:
            self.buffers[field] = self.builder.add_field(field)
        return self.buffers[field]

    def warn(self, message: str) -> None:
        self.warnings[(message, *self.position)] = None

    def doubt(self, token: object) -> None:
        self.doubts = (*self.doubts, token)

    def settle(self, token: object) -> None:
        self.doubts = tuple(other for other in self.doubts if other is not token)

    @contextlib.contextmanager
    def run_time_control(self) -> Iterator[None]:
        token = object()
        self.doubt(token)
        yield
        self.settle(token)


class _Current(threading.local):
    build: Build | None = None


current = _Current()


def build() -> Build:
    if current.build is None:
        raise _core.Error("this can only be used inside a kernel or a ti.func")
    return current.build


def builder() -> _core.Builder:
    return build().builder


@contextlib.contextmanager
def building(name: str) -> Iterator[Build]:
    current.build = Build(_core.Builder(name, context().default_float))
    try:
        yield current.build
    finally:
        current.build = None
