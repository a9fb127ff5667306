"""What `ti.init` sets up, and the kernel that is being built."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from pullback import _core
from pullback.taichi._base import _limits
from pullback.taichi._base._external_arrays import Lender

if TYPE_CHECKING:
    from pullback.taichi._base._timings import Timings
    from pullback.taichi._fields._layout import SNode
    from pullback.taichi._fields._storage import Storage
    from pullback.taichi._kernels._indirect_reads import Reads
    from pullback.taichi._kernels._instances import Instances


@dataclasses.dataclass
class Span:
    """A part of the program, whose writes to fields may be undone at its end."""

    is_undone: bool = False


@dataclasses.dataclass(eq=False)
class Context:
    """Everything between one `ti.init` and the next."""

    runtime: _core.Runtime
    default_float: _core.Type
    default_integer: _core.Type
    retain_grad: bool
    # For float fields whose needs_grad was left out: whether gradients flow through them. None if that is an error.
    infer_grad: bool | None
    debug: bool
    # What `ti.init` was given.
    config: dict[str, Any]
    timings: Timings | None = None
    compile_seconds: float = 0.0
    storages: weakref.WeakSet[Storage] = dataclasses.field(default_factory=weakref.WeakSet)
    # Those that are sparse or above a sparse one.
    nodes: weakref.WeakSet[SNode] = dataclasses.field(default_factory=weakref.WeakSet)
    # Each kernel owns its own.
    instances: weakref.WeakSet[Instances] = dataclasses.field(default_factory=weakref.WeakSet)
    # The captured constants whose change has drawn its warning.
    changed_constants: set[str] = dataclasses.field(default_factory=set)
    lender: Lender = dataclasses.field(init=False)
    # What fields hold from PyTorch's graph between `pullback.torch.differentiable` calls.
    leftovers: _core.Leftovers | None = None
    # The same for what they hold from one of its transforms, and what runs those calls again.
    transformed: _core.Leftovers | None = None
    replayer: _core.Replayer | None = None
    # Those of the leftovers that `from_torch` filled, and that may lack the gradient that would show their use.
    loaded: weakref.WeakSet[Storage] = dataclasses.field(default_factory=weakref.WeakSet)
    # Whether a solve is calling the user's operator, which must then do all its work in kernels.
    in_operator: bool = False
    # By checksum, the values that lost their derivative in a pickle: the region of the mode, and the place.
    pickled: dict[int, tuple[int, str]] = dataclasses.field(default_factory=dict)
    span: Span = dataclasses.field(default_factory=Span)
    _newly_placed: weakref.WeakSet[Storage] = dataclasses.field(default_factory=weakref.WeakSet)

    def __post_init__(self) -> None:
        self.lender = Lender(self.runtime)

    @property
    def newly_placed(self) -> weakref.WeakSet[Storage]:
        """What was placed on `ti.root` since the last launch or element access: what its `lazy_grad` applies to."""
        if self.runtime.used:
            self.runtime.used = False
            self._newly_placed.clear()
        return self._newly_placed

    def forget_instances(self, field: _core.Field | None = None) -> None:
        """The kernels that use `field`, or else all, compile again at their next call."""
        self.runtime.epoch += 1
        for instances in list(self.instances):
            instances.forget(field)


_context: Context | None = None


def context_if_any() -> Context | None:
    return _context


def context() -> Context:
    if _context is None:
        raise _core.Error("Pullback is not initialised; call ti.init() first")
    return _context


def replace_context(new: Context | None) -> None:
    global _context
    if current.build is not None:
        raise _core.Error("ti.init and ti.reset cannot be called inside a kernel")
    old, _context = _context, new
    if new is not None and new.runtime.uses_cuda:
        _finish_with_worker()
    if old is not None:
        with old.runtime:
            for storage in old.storages:
                storage.release()
            for node in old.nodes:
                node._release()
            old.forget_instances()
            old.leftovers = old.transformed = old.replayer = None
            old.runtime.finish()


@atexit.register
def _finish(fail: Callable[[], None] = _core.fail_at_exit) -> None:
    """A GPU's last launches may have yet to print, or to fail."""
    if _context is not None and _context.runtime.uses_cuda:
        try:
            _context.runtime.finish()
        except _core.Error as error:
            sys.excepthook(type(error), error, None)
            fail()


def _finish_with_worker() -> None:
    """A forked worker of `multiprocessing` runs only that package's finalizers at its exit. Ours is the last."""
    import multiprocessing.util

    def fail() -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, _finish, (fail,), exitpriority=-1000)


class _Fork(threading.local):
    """A fork takes a turn, since the child would wait for ever for one that another thread had."""

    runtime: _core.Runtime | None = None

    def begin(self) -> None:
        self.runtime = None if _context is None else _context.runtime.__enter__()

    def end(self, in_child: bool = False) -> None:
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            if in_child:
                runtime.forget_other_threads()
            runtime.__exit__()


_fork = _Fork()
os.register_at_fork(before=_fork.begin, after_in_parent=_fork.end, after_in_child=lambda: _fork.end(in_child=True))


@dataclasses.dataclass
class Build:
    """One kernel instance under construction."""

    builder: _core.Builder
    reads: Reads
    buffers: dict[_core.Field, int] = dataclasses.field(default_factory=dict)
    # Of those buffers that are the user's.
    storages: dict[_core.Field, Storage] = dataclasses.field(default_factory=dict)
    has_symbols: bool = False
    # The number of each setting of the code, by the slot of the symbol that gives its value and by its type.
    settings: dict[tuple[int, _core.Type], int] = dataclasses.field(default_factory=dict)
    position: tuple[str, int] = ("", 0)
    # In order and without repeats, which unrolling would give. Each is a message, a file and a line.
    warnings: dict[tuple[str, str, int], None] = dataclasses.field(default_factory=dict)
    # A token for each reason why the current code may not run exactly once: a branch, a loop or an earlier jump.
    doubts: tuple[object, ...] = ()
    next_loop_is_serial: bool = False
    next_block_size: int = _core.DEFAULT_BLOCK_SIZE
    inlining_depth: int = 0
    real_func_depth: int = 0
    static_depth: int = 0
    unrolled: int = 0
    # The numbers of the blocks around the current code, and how many have begun.
    blocks: list[int] = dataclasses.field(default_factory=lambda: [0])
    block_count: int = 0
    # By block, the fields that `stop_grad` names there.
    stopped: dict[int, set[_core.Field]] = dataclasses.field(default_factory=dict)
    # Whether one came too late for a read, so that the kernel must be translated again.
    stopped_late: bool = False
    # Made when the kernel first uses a sparse node.
    sparse_if_any: _core.SparseKernel | None = None

    @property
    def sparse(self) -> _core.SparseKernel:
        self.sparse_if_any = self.sparse_if_any or _core.SparseKernel(self.builder, self.buffers.__setitem__)
        return self.sparse_if_any

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        self.block_count += 1
        self.blocks.append(self.block_count)
        yield
        self.blocks.pop()

    def count_unrolled(self, expected: int = 0) -> None:
        """Counts a static trip or an inlined call. A loop that is `expected` to have too many is refused at once."""
        self.unrolled += 1
        if max(self.unrolled, expected) > _limits.MAX_UNROLLED:
            raise ValueError(
                f"the kernel unrolls more than {_limits.MAX_UNROLLED} trips and calls, the limit; use a run-time loop"
            )

    def is_stopped(self, field: _core.Field) -> bool:
        return bool(self.stopped) and any(field in self.stopped.get(block, ()) for block in self.blocks)

    def buffer(self, field: _core.Field) -> int:
        if field not in self.buffers:
            self.buffers[field] = self.builder.add_field(field.declaration)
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
    in_jax_function = False


current = _Current()


def build() -> Build:
    if current.build is None:
        raise _core.Error("this can only be used inside a kernel or a ti.func")
    return current.build


def builder() -> _core.Builder:
    return build().builder


@contextlib.contextmanager
def building(name: str, reads: Reads) -> Iterator[Build]:
    current.build = Build(_core.Builder(name, context().default_float), reads)
    frames = sys.getrecursionlimit()
    sys.setrecursionlimit(max(frames, _limits.TRANSLATOR_FRAMES))
    try:
        _core.set_building(True)
        yield current.build
    finally:
        sys.setrecursionlimit(frames)
        _core.set_building(False)
        current.build = None
