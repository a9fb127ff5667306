from collections.abc import Sequence
from typing import Literal, TypeAlias

from pullback import _native
from pullback._operators.types import Array, Tensor

PadMode: TypeAlias = Literal["constant", "replicate", "reflect", "circular"]


def pad(
    x: Tensor,
    pads: Sequence[int],
    mode: PadMode = "constant",
    value: complex | None = None,
    *,
    out: Tensor | None = None,
) -> Array:
    """Pads the last axes of `x`, of any dtype. `pads` holds (left, right) pairs, the last axis first.

    A negative amount crops. "replicate" and "reflect" pad first and crop afterwards, and "circular" wraps what the crop
    leaves. "constant" fills with `value`, or zero. A new result has its axes in the same order in memory as `x`.
    """
    return _native.pad(x, pads, mode, value, out)


def pad_backward(
    grad_y: Tensor, shape: Sequence[int], pads: Sequence[int], mode: PadMode = "constant", *, out: Tensor | None = None
) -> Array:
    """The gradient of `pad` for an `x` of `shape`: each element gets the sum of `grad_y` over its copies."""
    return _native.pad_backward(grad_y, shape, pads, mode, out)
