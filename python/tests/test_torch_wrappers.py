"""Kernels on tensors outside any mode, and wrapped by hand in a `torch.autograd.Function`."""

import pytest
import torch
from support import uniform
from torch.autograd import Function, forward_ad
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch_cases import QUIET
from torch_kernels import Array, Saving, wave

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = [QUIET, pytest.mark.usefixtures("interpreter")]

N = 4


def leaf(seed=0):
    return torch.tensor(uniform(N, seed), requires_grad=True)


@ti.kernel
def wave_by_hand(x: Array, y: Array):
    for i in x:
        x.grad[i] += ti.cos(x[i]) * y.grad[i]


class WithOwnKernel(Saving):
    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        y.grad = gradient
        wave_by_hand(x, y)
        return x.grad.clone()


class Detaching(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.y = x.detach().requires_grad_(), torch.zeros_like(x, requires_grad=True)
        wave(ctx.x, ctx.y)
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, gradient):
        ctx.y.grad = gradient.contiguous()
        wave.grad(ctx.x, ctx.y)
        return ctx.x.grad


class Late(Function):
    """It has no gradients until its backward, and holds the one that it returns."""

    @staticmethod
    def forward(x):
        wave(x.detach(), y := torch.zeros_like(x))
        return y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, gradient):
        x, y = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        x.grad, y.grad = (result := torch.zeros_like(x)), gradient.contiguous()
        wave.grad(x, y)
        return result


def through_fields():
    a, b = (ti.field(ti.f64, N, needs_grad=True) for _ in range(2))

    @ti.kernel
    def compute():
        for i in a:
            b[i] = ti.sin(a[i])

    class Fields(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            a.from_torch(x)
            compute()
            return b.to_torch()

        @staticmethod
        def backward(ctx, gradient):
            a.from_torch(*ctx.saved_tensors)
            a.grad.fill(0)
            b.grad.from_torch(gradient)
            compute.grad()
            return a.grad.to_torch()

    return Fields


@pytest.fixture(params=[Saving, WithOwnKernel, Detaching, Late, None])
def sine(request):
    return (request.param or through_fields()).apply


def model(sine, x):
    """The terms of the sum share one gradient, and both a leaf and a computed tensor are used twice."""
    h = 2 * x
    return ((x.exp() + sine(x) + sine(x) + sine(h) + sine(sine(h))) * torch.arange(1.0, N + 1)).sum()


@pytest.mark.parametrize(
    "around",
    [lambda f: f, differentiable, lambda f: lambda x: checkpoint(f, x, use_reentrant=True)],
    ids=["plain", "differentiable", "checkpoint"],
)
def test_a_wrapper_adds_to_gradients_as_an_operator_does(sine, around):
    x, twin = leaf(), leaf()
    for _ in range(2):
        around(lambda x: model(sine, x))(x).backward()
        model(torch.sin, twin).backward()
        assert_close(x.grad, twin.grad)


def test_a_wrapper_passes_gradcheck_and_leaves_grad_alone(sine):
    x = leaf()
    x.grad = torch.ones_like(x)
    assert torch.autograd.gradcheck(sine, x, check_undefined_grad=False)
    assert_close(x.grad, torch.ones_like(x))


@pytest.mark.parametrize("wrapper", [Saving, WithOwnKernel, Detaching, Late])
def test_a_wrapper_between_launches_on_a_tape(wrapper):
    @ti.kernel
    def add_up(x: Array, total: Array):
        for i in x:
            total[None] += x[i]

    x, y, loss = leaf(), leaf(1), torch.zeros((), dtype=torch.float64, requires_grad=True)
    with ti.ad.Tape(loss):
        wave(x, y)
        add_up(wrapper.apply(y), loss)
        add_up(y, loss)
    assert_close(x.grad, (x.sin().cos() + 1) * x.cos())


def test_a_wrapper_may_leave_the_gradient_in_place():
    class Leaving(Saving):
        @staticmethod
        def backward(ctx, gradient):
            Saving.backward(ctx, gradient)

    x = leaf()
    for count in (1, 2):
        Leaving.apply(x).sum().backward()
        assert_close(x.grad, count * x.cos())


def test_a_gradient_that_may_be_a_seed_is_refused():
    class Residual(Saving):
        @staticmethod
        def backward(ctx, gradient):
            ctx.saved_tensors[0].grad = gradient.clone()
            return Saving.backward(ctx, gradient)

    x = leaf()
    assert_close(torch.autograd.grad(Residual.apply(x * 1).sum(), x)[0], 1 + x.cos())
    with pytest.raises(pullback.GradientError, match=r"x\.grad was replaced between"):
        Residual.apply(x).sum().backward()


@pytest.mark.parametrize("detaches", [False, True])
def test_a_tape_in_a_wrapper_s_forward(detaches):
    class Taping(Function):
        @staticmethod
        def forward(ctx, x):
            x, y = x.detach().requires_grad_() if detaches else x, torch.zeros_like(x, requires_grad=True)
            with ti.ad.Tape(y):
                wave(x, y)
            ctx.slope = x.grad.clone()
            return y.detach()

        @staticmethod
        def backward(ctx, gradient):
            return ctx.slope * gradient

    x = torch.ones(1, requires_grad=True)
    if detaches:
        Taping.apply(x).backward()
        assert_close(x.grad, x.cos())
    else:
        with pytest.raises(pullback.GradientError, match=r"left its result in x\.grad"):
            Taping.apply(x).backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_gradient_is_made_under_no_grad(mode):
    @ti.kernel
    def descend(x: ti.types.ndarray(needs_grad=True)):
        for i in x:
            x[i] -= x.grad[i]

    x, y = leaf(), leaf(1)
    with mode():
        wave(x, y)
        descend(x)
    assert x.grad is y.grad is None
    y.grad = torch.ones_like(y)
    with mode():
        descend(y)
    assert_close(y, leaf().sin() - 1)
    with torch.no_grad():
        wave_by_hand(x, y)
    assert_close(x.grad, x.cos())


def test_pytorch_may_carry_on_from_a_reverse_by_hand():
    x = leaf()
    y = 3 * x
    ti.kernel(double_in_place)(y)
    y.grad = torch.ones_like(y)
    ti.kernel(double_in_place).grad(y)
    y.backward(y.grad)
    assert_close(x.grad, torch.full_like(x, 6))


def double_in_place(x: Array):
    for i in x:
        x[i] = 2 * x[i]


@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[1:3], lambda h: h.chunk(2)[1], torch.Tensor.detach])
def test_pytorch_refuses_what_a_kernel_overwrote(part):
    h = leaf() * 1
    squares = h * h
    wave(view := part(h), view)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()


class Copying(torch.Tensor):
    """Hands out copies wherever it is asked for its memory."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.clone() if func in (torch.Tensor.detach, torch.Tensor.contiguous) else result

    def numpy(self):
        return super().numpy().copy()


@pytest.mark.parametrize("launch", [wave, differentiable(wave)], ids=["plain", "differentiable"])
def test_a_subclass_is_written_in_place(launch):
    x, y = leaf(), torch.zeros(N, dtype=torch.float64).as_subclass(Copying)
    launch(x.as_subclass(Copying), y)
    assert y.tolist() == pytest.approx(x.sin().tolist())
    if y.requires_grad:
        assert_close(torch.autograd.grad(y.sum(), x)[0], x.cos(), check_stride=False)


def test_a_subclass_without_memory_is_refused():
    pair = TwoTensor(torch.ones(N), torch.ones(N))
    with pytest.raises(TypeError, match="argument y of kernel wave is a TwoTensor, which has no plain memory"):
        wave(torch.ones(N), pair)


def test_a_tangent_is_never_dropped():
    @ti.kernel
    def twice(value: float) -> float:
        return 2 * value

    field, y = ti.field(ti.f64, N), torch.zeros(N, dtype=torch.float64)
    uses = [lambda x: wave(x, y), field.from_torch, lambda x: twice(x[0])]
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(leaf().detach(), y + 1)
        for use in uses:
            with pytest.raises(pullback.Unsupported, match="has a tangent"):
                use(dual)
            use(dual.detach())
