"""What `ti.init` sets up, and the kernel that is being built."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pullback import _core

if TYPE_CHECKING:
    from pullback.taichi._field import Storage


@dataclasses.dataclass(eq=False)
class Session:
    """Everything between one `ti.init` and the next."""

    runtime: _core.Runtime
    default_float: _core.Type
    default_integer: _core.Type
    retain_grad: bool
    storages: weakref.WeakSet[Storage] = dataclasses.field(default_factory=weakref.WeakSet)
    # Placed since the last launch or element access: what `lazy_grad` applies to.
    newly_placed: list[Storage] = dataclasses.field(default_factory=list)
    # By kernel and template arguments.
    instances: dict[object, _core.Program] = dataclasses.field(default_factory=dict)


_session: Session | None = None


def session() -> Session:
    if _session is None:
        raise _core.Error("Pullback is not initialised; call ti.init() first")
    return _session


def replace_session(new: Session | None) -> None:
    global _session
    if _session is not None:
        for storage in _session.storages:
            storage.release()
        _session.instances.clear()
    _session = new


@dataclasses.dataclass
class Build:
    """One kernel instance under construction."""

    builder: _core.Builder
    buffers: dict[_core.Field, int] = dataclasses.field(default_factory=dict)
    next_loop_is_serial: bool = False
    inlining_depth: int = 0
    unrolled_trips: int = 0

    def buffer(self, field: _core.Field) -> int:
        if field not in self.buffers:
            self.buffers[field] = self.builder.add_field(field)
        return self.buffers[field]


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
    current.build = Build(_core.Builder(name, session().default_float))
    try:
        yield current.build
    finally:
        current.build = None
