"""A radix sort finds the order, from integers that rank as the keys do. Only the copies that follow have gradients."""

from typing import Any

import numpy as np

from pullback.taichi._base._state import builder
from pullback.taichi._fields._field import Field
from pullback.taichi._fields._ndarray import Ndarray, ndarray
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._loops import loop_config
from pullback.taichi._values import _dtypes
from pullback.taichi._values._dtypes import DataType, f32, f64, i32, u32, u64
from pullback.taichi._values._intrinsics import bit_cast, cast, select
from pullback.taichi._values._scalars import Expr
from pullback.taichi.algorithms._sequences import Array, Index, require_sequence, scratch_like, sequence_kernel

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
# A chunk has a count for each digit, and one iteration adds up a digit's counts.
_MIN_CHUNK = 2 * _DIGITS
_MAX_CHUNKS = 4096


def _rank_bits(dtype: DataType) -> int:
    bits = 8 * np.dtype(dtype._numpy).itemsize
    return max(bits, 32) if _dtypes.is_float(dtype._core) else bits


def _rank(key: Expr, unsigned: DataType) -> Any:
    """Both zeros have the same rank, and NaN has the highest."""
    dtype = _dtypes.of(key.value.type)
    sign, none = unsigned(1 << (_rank_bits(dtype) - 1)), unsigned(0)
    if not _dtypes.is_float(dtype._core):
        return cast(key, unsigned) + (sign if np.issubdtype(dtype._numpy, np.signedinteger) else none)
    number = cast(Expr(builder().detach(key.value)), f64 if unsigned is u64 else f32)
    bits = bit_cast(number, unsigned)
    return select(number < 0, ~bits, select(number >= 0, bits | sign, ~none))


@sequence_kernel
def _rank_keys(sequence: Any, first: Index, ranks: Array, order: Array) -> None:
    for i in ranks:
        ranks[i] = _rank(sequence[first + i], ranks.dtype)
        order[i] = i


def _digit(rank: Any, shift: Any) -> Any:
    return cast(rank >> shift, i32) & (_DIGITS - 1)


@Kernel
def _sort_by_digit(
    ranks: Array,
    order: Array,
    new_ranks: Array,
    new_order: Array,
    counts: Array,
    starts: Array,
    size: Index,
    shift: Index,
) -> None:
    length, chunks = ranks.shape[0], counts.shape[0]
    for chunk, digit in counts:
        counts[chunk, digit] = 0
    for chunk in range(chunks):
        for k in range(min(size, length - chunk * size)):
            counts[chunk, _digit(ranks[chunk * size + k], shift)] += 1
    for digit in range(_DIGITS):
        earlier = 0
        for chunk in range(chunks):
            earlier, counts[chunk, digit] = earlier + counts[chunk, digit], earlier
        starts[digit] = earlier
    lower = 0
    loop_config(serialize=True)
    for digit in range(_DIGITS):
        lower, starts[digit] = lower + starts[digit], lower
    for chunk in range(chunks):
        for k in range(min(size, length - chunk * size)):
            rank = ranks[chunk * size + k]
            digit = _digit(rank, shift)
            place = starts[digit] + counts[chunk, digit]
            counts[chunk, digit] += 1
            new_ranks[place], new_order[place] = rank, order[chunk * size + k]


def _find_order(keys: Field) -> Ndarray:
    """For each place, the position of the key that belongs there."""
    length, bits = keys.shape[0], _rank_bits(keys.dtype)
    size = max(_MIN_CHUNK, -(-length // _MAX_CHUNKS))
    old, new = ((ndarray(u64 if bits > 32 else u32, length), ndarray(i32, length)) for _ in range(2))
    counts, starts = ndarray(i32, (-(-length // size), _DIGITS)), ndarray(i32, _DIGITS)
    _rank_keys(keys, *old)
    for shift in range(0, bits, _DIGIT_BITS):
        _sort_by_digit(*old, *new, counts, starts, size, shift)
        old, new = new, old
    return old[1]


@sequence_kernel
def _gather(sequence: Any, first: Index, order: Array, gathered: Array) -> None:
    for i in order:
        gathered[i] = sequence[first + order[i]]


@sequence_kernel
def _put_back(sequence: Any, first: Index, gathered: Array) -> None:
    for i in gathered:
        sequence[first + i] = gathered[i]


def parallel_sort(keys: Any, values: Any = None) -> None:
    """Sorts a field or an ndarray of numbers in ascending order, and moves the elements of `values` along with them.

    Equal keys keep their order, and NaN goes last.
    """
    sequences = [require_sequence("parallel_sort: keys", keys)]
    if keys._storage.element_shape:
        raise TypeError(
            f"parallel_sort: keys has elements of shape {keys._storage.element_shape} but must hold scalars"
        )
    length = keys.shape[0]
    for member in () if values is None else values._leaves() if isinstance(values, StructField) else [values]:
        sequences.append(require_sequence("parallel_sort: values", member, length))
    if length < 2:
        return
    order = _find_order(keys)
    # All are read before any is written, since the keys may be a part of the values.
    copies = [scratch_like(sequence, length) for sequence in sequences]
    for sequence, copy in zip(sequences, copies, strict=True):
        _gather(sequence, order, copy)
    for sequence, copy in zip(sequences, copies, strict=True):
        _put_back(sequence, copy)
