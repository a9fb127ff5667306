"""What a kernel's `for` can run over."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pullback.taichi._base import _lengths, _state
from pullback.taichi._base._errors import TaichiCompilationError
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._layout import SNode, integers
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._values import _dtypes, _scalars
from pullback.taichi._values._matrix import SEQUENCES, Matrix, Vector


@dataclasses.dataclass(frozen=True)
class IndexSpace:
    """A product of ranges. A `grouped` one gives its indices as one vector."""

    bounds: list[tuple[Any, Any]]
    grouped: bool = False
    # For a range with a step, whose one axis only counts the trips: its start and step.
    stride: tuple[Any, Any] | None = None
    # If only the active cells of a node count.
    node: SNode | None = None

    def __length_hint__(self) -> int:
        known = all(isinstance(bound, int) for bounds in self.bounds for bound in bounds)
        return int(math.prod(max(end - begin, 0) for begin, end in self.bounds)) if known else 0

    def __iter__(self) -> Iterator[Any]:
        if self.stride is not None:
            raise TypeError("this range is known only when the kernel runs, so it cannot be unrolled")
        if self.node is not None:
            raise TypeError("which cells are active is known only when the kernel runs, so they cannot be unrolled")
        ranges = [range(begin, end) for begin, end in self.bounds]
        for indices in _product(ranges) if all(ranges) else ():
            yield Vector._of((len(indices),), list(indices)) if self.grouped else indices


def _product(ranges: list[range]) -> Iterator[tuple[int, ...]]:
    """Unlike `itertools.product`, this does not build each range first, so a huge one can be refused."""
    if not ranges:
        return iter([()])
    return itertools.chain.from_iterable(((i, *rest) for rest in _product(ranges[1:])) for i in ranges[0])


def ndrange(*args: Any) -> IndexSpace:
    """All combinations of indices, the last fastest. Each argument is an end, or a pair (begin, end)."""
    bounds = []
    for argument in args:
        pair = tuple(argument) if isinstance(argument, (*SEQUENCES, Matrix)) else (0, argument)
        if len(pair) != 2 or any(_dtypes.is_float(_scalars.type_of(bound)) for bound in pair):
            raise TypeError(f"an argument of ndrange is {argument!r} but must be an integer or a pair of integers")
        bounds.append(pair)
    return IndexSpace(bounds)


def _count_trips(begin: int, end: int, step: int) -> int:
    return len(range(begin, end, step))


def _static_range(bounds: Sequence[Any], is_looped_over: bool) -> Any:
    if not (is_looped_over and len(bounds) <= 3 and any(map(_lengths.is_open, bounds))):
        return range(*bounds)
    if len(bounds) == 3:
        return IndexSpace([(0, _lengths.compute(_count_trips, *bounds))], stride=(bounds[0], bounds[2]))
    return IndexSpace([(0, bounds[0]) if len(bounds) == 1 else (bounds[0], bounds[1])])


def _is_index(number: int) -> bool:
    return -(2**31) <= number < 2**31


def _bound(value: Any) -> Any:
    if isinstance(value, _scalars.Expr) or (type(value) is int and not _is_index(value)):
        return _scalars.Expr(_state.builder().loop_bound(_scalars.lower(value)))
    return _scalars.convert(value, _dtypes.i32)


def kernel_range(*args: Any, is_looped_over: bool = False) -> Any:
    """`range`, whose bounds may be run-time values. Symbols stay open only in the range of a run-time loop."""
    if all(isinstance(argument, int) for argument in args):
        return _static_range(args, is_looped_over)
    if not 1 <= len(args) <= 3:
        raise TypeError(f"range takes 1 to 3 arguments but got {len(args)}")
    bounds = [_bound(argument) for argument in args]
    if not any(isinstance(bound, _scalars.Expr) for bound in bounds):
        return _static_range(bounds, is_looped_over)
    if len(bounds) == 3:
        begin, end, step = bounds
        if isinstance(step, int) and step == 0:
            raise ValueError("the step of a range must not be zero")
        # The count is rounded up, in 64 bits so that far bounds do not wrap.
        count = -((_scalars.convert(begin, _dtypes.i64) - end) // step)
        return IndexSpace([(0, _scalars.binary("max", count, 0))], stride=(begin, step))
    return IndexSpace([(0, bounds[0]) if len(bounds) == 1 else (bounds[0], bounds[1])])


def index_space(iterable: Any) -> IndexSpace:
    if isinstance(iterable, IndexSpace):
        return iterable
    if isinstance(iterable, StructField):
        iterable = iterable._leaves()[0]
    if isinstance(iterable, Field):
        iterable._in_kernel()
        return IndexSpace(iterable._bounds(), node=None if iterable._storage.sparse is None else iterable.snode)
    if isinstance(iterable, SNode) and iterable.shape:
        firsts = iterable._offset or (0,) * len(iterable.shape)
        bounds = [(first, first + length) for first, length in zip(firsts, iterable.shape, strict=True)]
        return IndexSpace(bounds, node=None if iterable._gate is None else iterable)
    if not isinstance(iterable, range):
        raise TypeError(
            f"a run-time loop runs over range, ti.ndrange, a field or a node, not {_scalars.describe(iterable)}; "
            "wrap it in ti.static to unroll it"
        )
    if iterable.step != 1:
        if iterable and not (_is_index(iterable[0]) and _is_index(iterable[-1])):
            raise ValueError(f"the indices of {iterable} do not fit in i32")
        return IndexSpace([(0, len(iterable))], stride=(iterable.start, iterable.step))
    return IndexSpace([(iterable.start, iterable.stop)])


def grouped(x: Any) -> IndexSpace:
    """The indices of a field or an `ndrange`, as one vector for each iteration."""
    return dataclasses.replace(index_space(x), grouped=True)


def static(x: Any, *xs: Any) -> Any:
    """Evaluates while compiling: unrolls a `for`, picks the arm of an `if`, or names a Python value."""
    for value in (x, *xs):
        if isinstance(value, _scalars.Expr):
            value._refuse()
    return (x, *xs) if xs else x


def static_assert(cond: Any, msg: str | None = None) -> None:
    """Refuses to compile the kernel unless `cond` holds."""
    if not cond:
        raise TaichiCompilationError("a static assertion failed" + (f": {msg}" if msg else ""))


def static_print(*args: Any, **kwargs: Any) -> None:
    """Prints once, while the kernel compiles."""
    print(*args, **kwargs)


def loop_config(*, serialize: bool = False, parallelize: int | None = None, **hints: Any) -> None:
    """`serialize=True` or `parallelize=1` runs the next loop in order. `block_dim` is the size of its blocks.

    Other hints for GPUs are ignored.
    """
    for hint in hints.keys() - {"block_dim", "block_dim_adaptive", "bit_vectorize"}:
        raise TypeError(f"loop_config has no option {hint!r}")
    _state.build().next_loop_is_serial = bool(serialize) or parallelize == 1
    if hints.get("block_dim"):
        (_state.build().next_block_size,) = integers("block_dim", hints["block_dim"], 1)
