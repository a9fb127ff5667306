"""Running sums: each chunk is summed, those sums get their own running sums, and then each chunk goes on from there.

Sums of f16 are kept in f32, as its derivatives are.
"""

import operator
from typing import Any

from pullback._core import InvalidArgument
from pullback.taichi._fields._field import Field
from pullback.taichi._kernels._loops import loop_config
from pullback.taichi._values._dtypes import is_float, of_derivative, u1
from pullback.taichi._values._intrinsics import cast, zero
from pullback.taichi.algorithms._sequences import Array, Index, require_sequence, scratch_like, sequence_kernel

_CHUNK = 256
# Up to this length, one thread is done before several launches would be.
_SHORT = 2048


@sequence_kernel
def _sum_in_order(sequence: Any, first: Index, length: Index) -> None:
    total = cast(zero(sequence[first]), of_derivative(sequence.dtype))
    loop_config(serialize=True)
    for i in range(first, first + length):
        total += sequence[i]
        sequence[i] = total


@sequence_kernel
def _sum_chunks(sequence: Any, first: Index, length: Index, totals: Array) -> None:
    for chunk in range((length - 1) // _CHUNK):
        total = cast(zero(sequence[first]), of_derivative(sequence.dtype))
        for i in range(_CHUNK):
            total += sequence[first + chunk * _CHUNK + i]
        totals[chunk + 1] = total


@sequence_kernel
def _sum_within_chunks(sequence: Any, first: Index, length: Index, starts: Array) -> None:
    for chunk in range((length - 1) // _CHUNK + 1):
        total = starts[chunk]
        for i in range(_CHUNK):
            if chunk * _CHUNK + i < length:
                total += sequence[first + chunk * _CHUNK + i]
                sequence[first + chunk * _CHUNK + i] = total


def _accumulate(sequence: Field, length: int) -> None:
    # A CPU adds integers as fast as it reads them. Floats would drift in one long sum.
    is_quick = not (is_float(sequence.dtype._core) or sequence._storage.context.runtime.uses_cuda)
    if is_quick or length <= _SHORT:
        return _sum_in_order(sequence, length)
    starts = scratch_like(sequence, (length - 1) // _CHUNK + 1, of_derivative(sequence.dtype))
    _sum_chunks(sequence, length, starts)
    _accumulate(starts, starts.shape[0])
    return _sum_within_chunks(sequence, length, starts)


class PrefixSumExecutor:
    """Computes running sums over `length` elements."""

    def __init__(self, length: int) -> None:
        try:
            self.sorting_length = operator.index(length)
        except TypeError:
            raise TypeError(f"PrefixSumExecutor: length is {length!r} but must be an integer") from None
        if self.sorting_length < 0:
            raise InvalidArgument(f"PrefixSumExecutor: length is {length} but must not be negative")

    def run(self, input_arr: Any) -> None:
        """Replaces each of the first `length` elements of a field or an ndarray with its sum with those before it."""
        sequence = require_sequence("PrefixSumExecutor.run: input_arr", input_arr, self.sorting_length)
        if sequence.dtype is u1:
            raise TypeError("PrefixSumExecutor.run: input_arr holds u1 but must hold numbers")
        _accumulate(sequence, self.sorting_length)
