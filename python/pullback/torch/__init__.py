"""Pullback's operators as PyTorch functions and modules.

On the CPU they are fused custom operators. On any other device, and for second derivatives, forward mode and
`torch.func`, they are composites of PyTorch's own operators, with the same formulas.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("pullback.torch needs PyTorch: pip install torch", name="torch") from None

from pullback.torch._differentiable import differentiable
from pullback.torch._functions import (
    ada_norm,
    gated_residual,
    mhc_expand,
    mhc_head,
    mhc_post,
    mhc_pre,
    modulate,
    pad,
    sinkhorn,
    strided_slice,
)
from pullback.torch._modules import MHC, AdaLNZero, MHCHead

__all__ = [
    "MHC",
    "AdaLNZero",
    "MHCHead",
    "ada_norm",
    "differentiable",
    "gated_residual",
    "mhc_expand",
    "mhc_head",
    "mhc_post",
    "mhc_pre",
    "modulate",
    "pad",
    "sinkhorn",
    "strided_slice",
]
