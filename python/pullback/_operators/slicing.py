import builtins
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

from pullback import _native
from pullback._operators.types import Array, Tensor

Item: TypeAlias = SupportsIndex | builtins.slice | EllipsisType | None
Subscript: TypeAlias = Item | tuple[Item, ...]


@dataclass(frozen=True)
class Slice:
    """A subscript in the encoding of TensorFlow and `aclnnStridedSlice`.

    Entry i of the lists and bit i of the masks describe item i of the subscript, which need not be axis i. The item is
    `...`, `None` or the index `begin[i]` if its bit is set in `ellipsis_mask`, `new_axis_mask` or `shrink_axis_mask`,
    in that order. Otherwise it is `begin[i]:end[i]:strides[i]`, less the bounds that `begin_mask` and `end_mask` mark.
    """

    begin: Sequence[int]
    end: Sequence[int]
    strides: Sequence[int]
    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


def slice(
    x: Tensor,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    *,
    out: Tensor | None = None,
) -> Array:
    """A copy of `x` with `starts[i]:ends[i]:steps[i]` taken along `axes[i]`. The defaults are the first axes, and 1."""
    return _native.slice(x, starts, ends, axes, steps, out)


def slice_backward(
    grad_y: Tensor,
    shape: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    *,
    out: Tensor | None = None,
) -> Array:
    """The gradient of `slice` for an `x` of `shape`: `grad_y` where the slice reads, and zero elsewhere."""
    return _native.slice_backward(grad_y, shape, starts, ends, axes, steps, out)


def strided_slice(x: Tensor, subscript: Subscript | Slice, *, out: Tensor | None = None) -> Array:
    """A copy of `x[subscript]`, for any dtype. Write it as `numpy.s_[1:, None, ..., ::-2]`, or as a `Slice`."""
    return _native.strided_slice(x, subscript, out)


def strided_slice_backward(
    grad_y: Tensor, shape: Sequence[int], subscript: Subscript | Slice, *, out: Tensor | None = None
) -> Array:
    """The gradient of `strided_slice` for an `x` of `shape`: `grad_y` at `subscript`, and zero elsewhere."""
    return _native.strided_slice_backward(grad_y, shape, subscript, out)
