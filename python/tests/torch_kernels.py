"""A kernel on tensors, and its wrapper in Taichi's style."""

import torch
from torch.autograd import Function

import pullback.taichi as ti

Array = ti.types.ndarray()


@ti.kernel
def wave(x: Array, y: Array):
    for i in x:
        y[i] = ti.sin(x[i])


class Saving(Function):
    """Returns the input's own `.grad`."""

    @staticmethod
    def forward(ctx, x):
        wave(x, y := torch.zeros_like(x, requires_grad=True))
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        y.grad = gradient
        wave.grad(x, y)
        return x.grad
