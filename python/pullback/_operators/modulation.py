from typing import Literal, TypeAlias

from pullback import _native
from pullback._operators.types import Array, Gradient, Outputs, Tensor, Wrt

Normalization: TypeAlias = Literal["layer", "rms"]


def modulate(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, out: Tensor | None = None
) -> Array:
    """`x * (1 + scale) + shift`, rounded once.

    `x` is [..., L, D]. `scale` and `shift` are each [..., D] or [..., 1, D], and count as zero when absent.
    """
    return _native.modulate(x, scale, shift, out)


def modulate_backward(
    grad_y: Tensor,
    x: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    wrt: Wrt = None,
    out: Outputs = None,
) -> tuple[Gradient, Gradient, Gradient]:
    """The gradients of `modulate` for `(x, scale, shift)`, with None for those that `wrt` does not name.

    They are `grad_y * (1 + scale)`, and the sums over L of `grad_y * x` and of `grad_y`. Only the second reads `x`.
    """
    return _native.modulate_backward(grad_y, x, scale, shift, wrt, out)


def ada_norm(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    normalization: Normalization = "layer",
    out: Tensor | None = None,
) -> Array:
    """`(z * weight + bias) * (1 + scale) + shift`, where `z` is `x` normalised along its last axis.

    For "layer", `z = (x - mean(x)) / sqrt(var(x) + eps)`. For "rms", `z = x / sqrt(mean(x ** 2) + eps)`.
    `x`, `scale` and `shift` are shaped as in `modulate`. `weight` and `bias` are [D], and default to one and zero.
    """
    return _native.ada_norm(x, scale, shift, weight, bias, eps, normalization, out)


def ada_norm_backward(
    grad_y: Tensor,
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-6,
    normalization: Normalization = "layer",
    grad_residual: Tensor | None = None,
    wrt: Wrt = None,
    out: Outputs = None,
) -> tuple[Gradient, Gradient, Gradient, Gradient, Gradient]:
    """The gradients of `ada_norm` for `(x, scale, shift, weight, bias)`, with None for those that `wrt` does not name.

    `grad_residual`, the gradient that reaches `x` by another way, is added to that of `x` in the same pass.
    """
    return _native.ada_norm_backward(grad_y, x, scale, shift, weight, bias, eps, normalization, grad_residual, wrt, out)


def gated_residual(x: Tensor, gate: Tensor, branch: Tensor, *, out: Tensor | None = None) -> Array:
    """`x + gate * branch`, rounded once. `x` and `branch` are [..., L, D], and `gate` is [..., D] or [..., 1, D]."""
    return _native.gated_residual(x, gate, branch, out)


def gated_residual_backward(
    grad_y: Tensor, gate: Tensor | None = None, branch: Tensor | None = None, *, wrt: Wrt = None, out: Outputs = None
) -> tuple[Gradient, Gradient]:
    """The gradients of `gated_residual` for `(gate, branch)`, with None for one that `wrt` does not name.

    They are the sum over L of `grad_y * branch`, and `grad_y * gate`. The gradient of `x` is `grad_y` itself.
    """
    return _native.gated_residual_backward(grad_y, gate, branch, wrt, out)
