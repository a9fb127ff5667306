"""A small call of each function of `pullback.torch`, for the tests to run in every setting."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import pullback.torch as pt

# PyTorch uses parts of itself that it has deprecated, and hides the last warning in a way that "error" defeats.
QUIET = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch", "ignore:The .grad attribute of a Tensor"
)


@dataclass
class Case:
    name: str
    shapes: dict
    options: dict = field(default_factory=dict)

    def inputs(self, dtype=torch.float64, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        values = [0.7 * torch.randn(shape, generator=generator, dtype=torch.float64) for shape in self.shapes.values()]
        return [it.to(device, dtype).requires_grad_() for it in values]

    def __call__(self, *inputs):
        results = getattr(pt, self.name)(**dict(zip(self.shapes, inputs, strict=True)), **self.options)
        return results if isinstance(results, tuple) else (results,)


MODULATION = {"x": (2, 3, 5), "scale": (2, 5), "shift": (2, 1, 5)}
STREAMS = {"x": (2, 3, 4)}
CASES = [
    Case("modulate", MODULATION),
    Case("ada_norm", MODULATION | {"weight": (5,), "bias": (5,)}, {"eps": 0.1}),
    Case("ada_norm", {"x": (3, 5), "shift": (5,)}, {"normalization": "rms"}),
    Case("gated_residual", {"x": (2, 3, 5), "gate": (2, 5), "branch": (2, 3, 5)}),
    Case("pad", {"input": (2, 3, 2, 3)}, {"pad": (2, -1), "value": 1.5}),
    *(
        Case("pad", {"input": (1, 2, 3, 4)}, {"pad": (-1, 2, 2, 0), "mode": it})
        for it in ("replicate", "reflect", "circular")
    ),
    Case("strided_slice", {"x": (3, 4, 5)}, {"subscript": np.s_[1:, None, ..., -1, 4:0:-2]}),
    Case("sinkhorn", {"logits": (2, 3, 3)}, {"iters": 3, "eps": 0.01}),
    Case("mhc_expand", {"x": (2, 4)}, {"streams": 3}),
    Case(
        "mhc_pre",
        STREAMS | {"fn": (15, 12), "scale": (3,), "base": (15,), "gamma": (3, 4)},
        {"iters": 3, "eps": 0.01, "norm_eps": 0.2},
    ),
    Case("mhc_post", STREAMS | {"h_res": (2, 3, 3), "h_out": (2, 4), "h_post": (2, 3)}),
    Case("mhc_post", STREAMS | {"h_res": (2, 3, 3)}),
    Case("mhc_head", STREAMS | {"fn": (3, 12), "scale": (1,), "base": (3,)}, {"eps": 0.01, "norm_eps": 0.2}),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def results_and_gradients(function, inputs, parameters=(), **options):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    grads = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in results]
    sources = [it for it in (*inputs, *parameters) if it.requires_grad]
    return *results, *torch.autograd.grad(results, sources, grads, **options)


class Model(nn.Module):
    """Uses every module, with parameters far from their initial values."""

    def __init__(self, layers=pt, dim=6, streams=3):
        super().__init__()
        self.expand = layers.mhc_expand
        self.streams = streams
        self.conditioned = layers.AdaLNZero(nn.Linear(dim, dim), dim)
        self.connected = layers.MHC(nn.Sequential(nn.Linear(dim, dim), nn.Tanh()), dim, streams)
        self.again = layers.MHC(nn.Linear(dim, dim), dim, streams)
        self.head = layers.MHCHead(dim, streams)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            parameter.data = 0.4 * torch.randn(parameter.shape, generator=generator)

    def forward(self, x, condition):
        return self.head(self.again(self.connected(self.expand(self.conditioned(x, condition), self.streams))))


def model_inputs(dtype=torch.float32, device="cpu", batch=2, length=3):
    return Case("", {"x": (batch, length, 6), "condition": (batch, 6)}).inputs(dtype, device)
