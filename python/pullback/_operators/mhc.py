from pullback import _native
from pullback._operators.types import Array, Gradient, Outputs, Tensor, Wrt


def mhc_expand(x: Tensor, streams: int = 4, *, out: Tensor | None = None) -> Array:
    """Copies each token of `x` [..., D] into N streams, giving [..., N, D]."""
    return _native.mhc_expand(x, streams, out)


def mhc_expand_backward(grad_y: Tensor, *, out: Tensor | None = None) -> Array:
    """The gradient of `mhc_expand`: the sum of `grad_y` [..., N, D] over its streams."""
    return _native.mhc_expand_backward(grad_y, out)


def sinkhorn(logits: Tensor, iters: int = 20, eps: float = 1e-6, *, out: Tensor | None = None) -> Array:
    """Brings the matrices `logits` [..., N, N] close to doubly stochastic ones.

    It takes the softmax of each row, adds `eps`, and divides by the column sums plus `eps`. Then, `iters - 1` times, it
    divides in the same way by the row sums and by the column sums.
    """
    return _native.sinkhorn(logits, iters, eps, out)


def sinkhorn_backward(
    grad_y: Tensor, logits: Tensor, iters: int = 20, eps: float = 1e-6, *, out: Tensor | None = None
) -> Array:
    """The gradient of the iterations that `sinkhorn` runs, and not that of their limit."""
    return _native.sinkhorn_backward(grad_y, logits, iters, eps, out)


def mhc_pre(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    gamma: Tensor | None = None,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: Outputs = None,
) -> tuple[Array, Array, Array, Array, Array]:
    """The step before a block. Returns `(h_in, h_post, h_res, h_mix, inv_rms)`; the last two are for the backward pass.

    With `v` a token's streams `x` [..., N, D] flattened, and `z` in parts of N, N and N * N with one scale for each:

        z      = scale * (fn @ (v * gamma)) / sqrt(mean(v ** 2) + norm_eps) + base
        h_in   = sum over i of (sigmoid(z_pre[i]) + eps) * x[i]
        h_post = 2 * sigmoid(z_post)
        h_res  = sinkhorn(z_res, iters, eps)

    `fn` is [N * (N + 2), N * D], `scale` [3], `base` [N * (N + 2)] and `gamma` [N, D]. They are float32, or float64 if
    `x` is.
    """
    return _native.mhc_pre(x, fn, scale, base, gamma, iters, eps, norm_eps, out)


def mhc_pre_backward(
    grad_h_in: Tensor | None,
    grad_h_post: Tensor | None,
    grad_h_res: Tensor | None,
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    h_mix: Tensor,
    inv_rms: Tensor,
    *,
    gamma: Tensor | None = None,
    iters: int = 20,
    eps: float = 1e-6,
    grad_residual: Tensor | None = None,
    h_res: Tensor | None = None,
    wrt: Wrt = None,
    out: Outputs = None,
) -> tuple[Gradient, Gradient, Gradient, Gradient, Gradient]:
    """The gradients of `mhc_pre` for `(x, fn, scale, base, gamma)`, with None for those that `wrt` does not name.

    An incoming gradient of None counts as zero. `grad_residual` is added to the gradient of `x` in the same pass, after
    mixing by `h_res` if that is given: pass the `grad_y` and `h_res` of `mhc_post` for the gradient of a whole layer.
    """
    return _native.mhc_pre_backward(
        grad_h_in, grad_h_post, grad_h_res, x, fn, scale, base, gamma, h_mix, inv_rms, iters, eps, grad_residual, h_res,
        wrt, out,
    )  # fmt: skip


def mhc_post(
    x: Tensor, h_res: Tensor, h_out: Tensor | None = None, h_post: Tensor | None = None, *, out: Tensor | None = None
) -> Array:
    """The step after a block: `y[j] = sum over i of h_res[i, j] * x[i], plus h_post[j] * h_out`, for each token.

    `x` is [..., N, D] and `h_out`, the block's output, [..., D]. `h_res` [..., N, N] and `h_post` [..., N] are float32,
    or float64 if `x` is. Without `h_out` and `h_post`, the streams are only mixed.
    """
    return _native.mhc_post(x, h_res, h_out, h_post, out)


def mhc_post_backward(
    grad_y: Tensor,
    x: Tensor | None = None,
    h_res: Tensor | None = None,
    h_out: Tensor | None = None,
    h_post: Tensor | None = None,
    *,
    wrt: Wrt = None,
    out: Outputs = None,
) -> tuple[Gradient, Gradient, Gradient, Gradient]:
    """The gradients of `mhc_post` for `(x, h_res, h_out, h_post)`, with None for those that `wrt` does not name."""
    return _native.mhc_post_backward(grad_y, x, h_res, h_out, h_post, wrt, out)


def mhc_head(
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out: Outputs = None,
) -> tuple[Array, Array, Array]:
    """Folds the streams `x` [..., N, D] into `y` [..., D], as `mhc_pre` makes `h_in`.

    `fn` is [N, N * D], `scale` [1] and `base` [N].
    Returns `(y, h_mix, inv_rms)`; the last two are for the backward pass.
    """
    return _native.mhc_head(x, fn, scale, base, eps, norm_eps, out)


def mhc_head_backward(
    grad_y: Tensor,
    x: Tensor,
    fn: Tensor,
    scale: Tensor,
    base: Tensor,
    h_mix: Tensor,
    inv_rms: Tensor,
    *,
    eps: float = 1e-6,
    wrt: Wrt = None,
    out: Outputs = None,
) -> tuple[Gradient, Gradient, Gradient, Gradient]:
    """The gradients of `mhc_head` for `(x, fn, scale, base)`, with None for those that `wrt` does not name."""
    return _native.mhc_head_backward(grad_y, x, fn, scale, base, h_mix, inv_rms, eps, wrt, out)
