"""The threads of one warp: each 32 consecutive threads of a block, its lanes.

A `mask` has a bit for each lane that takes part. A shuffle from a lane that does not come to it gives zero.
"""

from __future__ import annotations

from typing import Any

from pullback import _core
from pullback._core import WARP_SIZE
from pullback.taichi._base._state import builder
from pullback.taichi._values._dtypes import f32, i32, u32
from pullback.taichi._values._intrinsics import cast, select
from pullback.taichi._values._scalars import Expr, binary, lower
from pullback.taichi.simt.block import thread_idx

__all__ = [
    "active_mask",
    "all_nonzero",
    "any_nonzero",
    "ballot",
    "match_all",
    "match_any",
    "shfl_down_f32",
    "shfl_down_i32",
    "shfl_sync_f32",
    "shfl_sync_i32",
    "shfl_up_f32",
    "shfl_up_i32",
    "shfl_xor_f32",
    "shfl_xor_i32",
    "sync",
    "unique",
]


def _bits(mask: Any) -> _core.Value:
    """A plain 0xFFFFFFFF does not fit the default integer type."""
    return lower(cast(mask, u32) if isinstance(mask, int) else mask)


def _lanes_where(mask: Any, predicate: Any) -> Any:
    bits = _bits(mask)
    return Expr(_core.ballot(builder(), bits, lower(predicate))) & cast(Expr(bits), u32)


def sync(mask: Any) -> None:
    """Waits for the lanes in `mask`."""
    _lanes_where(mask, False)


def ballot(predicate: Any) -> Any:
    """An i32 with a bit for each lane that comes here with a predicate that is not zero."""
    return cast(Expr(_core.ballot(builder(), _bits(0), lower(predicate))), i32)


def active_mask() -> Any:
    """A u32 with a bit for each lane that comes here."""
    return cast(ballot(True), u32)


def any_nonzero(mask: Any, predicate: Any) -> Any:
    """1 if any lane's predicate is not zero, and else 0."""
    return cast(_lanes_where(mask, predicate) != 0, i32)


def all_nonzero(mask: Any, predicate: Any) -> Any:
    """1 if no lane's predicate is zero, and else 0."""
    return 1 - any_nonzero(mask, predicate == 0)


def unique(mask: Any, predicate: Any) -> Any:
    """1 if all the predicates are zero or none is, and else 0."""
    return all_nonzero(mask, predicate) | (1 - any_nonzero(mask, predicate))


def _shuffle(mask: Any, value: Any, lane: Any) -> Any:
    return Expr(_core.shuffle(builder(), _bits(mask), lower(value), lower(lane)))


def match_any(mask: Any, value: Any) -> Any:
    """A u32 with a bit for each lane that has the same value."""
    matches = builder().declare(_bits(0))
    lane = Expr(builder().begin_for([(lower(0), lower(WARP_SIZE))], True)[0])
    builder().update_variable("or", matches, lower(cast(_shuffle(mask, value, lane) == value, u32) << lane))
    builder().end_loop()
    return Expr(builder().get(matches)) & _lanes_where(mask, True)


def match_all(mask: Any, val: Any) -> Any:
    """`mask` as a u32 if all the lanes have the same value, and else 0."""
    return select(match_any(mask, val) == _lanes_where(mask, True), cast(Expr(_bits(mask)), u32), cast(0, u32))


def _shuffle_nearby(mask: Any, value: Any, op: str, offset: Any) -> Any:
    """As in CUDA, only the low bits of the offset count, and a lane beyond the warp stands for the thread's own."""
    own = thread_idx() % WARP_SIZE
    lane = binary(op, own, cast(offset & (WARP_SIZE - 1), i32))
    return _shuffle(mask, value, select((lane >= 0) & (lane < WARP_SIZE), lane, own))


def shfl_sync_i32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of lane `offset`, modulo 32."""
    return _shuffle(mask, cast(val, i32), offset)


def shfl_sync_f32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of lane `offset`, modulo 32."""
    return _shuffle(mask, cast(val, f32), offset)


def shfl_up_i32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane that is `offset` lower, or the thread's own if there is none."""
    return _shuffle_nearby(mask, cast(val, i32), "sub", offset)


def shfl_up_f32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane that is `offset` lower, or the thread's own if there is none."""
    return _shuffle_nearby(mask, cast(val, f32), "sub", offset)


def shfl_down_i32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane that is `offset` higher, or the thread's own if that is past 31."""
    return _shuffle_nearby(mask, cast(val, i32), "add", offset)


def shfl_down_f32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane that is `offset` higher, or the thread's own if that is past 31."""
    return _shuffle_nearby(mask, cast(val, f32), "add", offset)


def shfl_xor_i32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane whose number differs in the bits of `offset`."""
    return _shuffle_nearby(mask, cast(val, i32), "xor", offset)


def shfl_xor_f32(mask: Any, val: Any, offset: Any) -> Any:
    """The value of the lane whose number differs in the bits of `offset`."""
    return _shuffle_nearby(mask, cast(val, f32), "xor", offset)
