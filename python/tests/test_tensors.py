"""PyTorch's tensors as arguments, as the loss, and in copies to and from fields."""

import numpy as np
import pytest
import torch
from support import assert_values, field_of, run_python, uniform
from torch.testing import assert_close

import pullback
import pullback.taichi as ti

N = 19
Array = ti.types.ndarray()


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@ti.kernel
def accumulate(x: Array, y: Array):
    for i in x:
        y[i] += x[i] ** 2


@ti.kernel
def measure(y: Array, loss: Array):
    for i in y:
        loss[None] += ti.sin(y[i])


def test_importing_the_language_does_not_import_pytorch(tmp_path):
    code = "import sys, pullback.taichi as ti; ti.init(); print('torch' in sys.modules)"
    assert run_python("-c", code, folder=tmp_path).stdout == "False\n"


def test_a_tensor_is_used_in_place(engine):
    @ti.kernel
    def normalise(v: ti.types.ndarray(dtype=ti.types.vector(3, ti.f32), ndim=1), counts: Array):
        for i in v:
            v[i] = v[i].normalized()
            counts[i] += i

    whole, counts = torch.rand(N + 1, 3) + 1, torch.ones(N, dtype=torch.int64)
    expected = torch.cat([whole[:1], torch.nn.functional.normalize(whole[1:])])
    normalise(whole[1:], counts)
    assert_close(whole, expected)
    assert_close(counts, torch.arange(N) + 1)


def test_a_tape_adds_to_gradients_and_never_carries_the_old_ones_back(engine, retain_grad):
    x, y, loss = leaf(uniform(N)), leaf(np.zeros(N)), leaf(5.0)
    for count in (1, 2):
        y.data.zero_()
        with ti.ad.Tape(loss, retain_grad=retain_grad):
            accumulate(x, y)
            measure(y, loss)
        assert_close(loss, (x**2).sin().sum())
        assert_close(x.grad, count * 2 * x * (x**2).cos())


def test_overwritten_tensors_and_fields_on_one_tape(engine):
    values = uniform(N)
    x, gain, loss = leaf(values), field_of(1.5), field_of(0.0)

    @ti.kernel
    def step(state: Array):
        for i in state:
            state[i] = ti.sin(state[i] * gain[None])
            loss[None] += state[i]

    with ti.ad.Tape(loss):
        for _ in range(3):
            step(x)
    start, factor = leaf(values), leaf(1.5)
    states = [start]
    for _ in range(3):
        states.append((states[-1] * factor).sin())
    torch.stack(states[1:]).sum().backward()
    assert_close((x, x.grad), (states[-1], start.grad))
    assert_values(gain.grad, factor.grad.item())


def test_by_hand_inside_an_autograd_function(engine):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, ctx.y = x.detach().requires_grad_(), torch.zeros_like(x, requires_grad=True)
            accumulate(ctx.x, ctx.y)
            return ctx.y.detach()

        @staticmethod
        def backward(ctx, gradient):
            ctx.y.grad = gradient.contiguous()
            accumulate.grad(ctx.x, ctx.y)
            return ctx.x.grad

    x = leaf(uniform(N))
    Square.apply(x * 3).sum().backward()
    assert_close(x.grad, 18 * x)


def test_kernels_read_and_seed_gradients(engine):
    @ti.kernel
    def seed(y: Array):
        for i in y:
            y.grad[i] = i

    x, y, loss = leaf(uniform(N)), leaf(np.zeros(N)) * 1, leaf(0.0)
    with ti.ad.Tape(loss):
        accumulate(x, y)
        ti.ad.no_grad(seed)(y)
    assert_close(x.grad, 2 * x * torch.arange(N))
    with pytest.raises(TypeError, match="y is a tensor, which has no gradient; use requires_grad=True"):
        seed(torch.zeros(N))


def test_needs_grad_false_makes_an_argument_a_constant(engine):
    @ti.kernel
    def dot(a: ti.types.ndarray(needs_grad=False), b: ti.types.ndarray(needs_grad=True), loss: Array):
        for i in a:
            loss[0] += a[i] * b[i]

    x, loss = leaf(uniform(N)), leaf([0.0])
    with ti.ad.Tape(loss):
        dot(x, x, loss)
    assert_close(x.grad, x)


def test_pytorch_and_the_tape_learn_of_each_other_s_writes(interpreter):
    x, loss = leaf(uniform(N)), leaf(0.0)
    y = x * 1
    squares = y * y
    accumulate(x.detach(), y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squares.sum().backward()
    with pytest.raises(pullback.GradientError, match=r"(?s)a kernel overwrote y.*differentiable.*test_tensors\.py"):
        y.sum().backward()
    y = leaf(np.zeros(N))
    with pytest.raises(pullback.GradientError, match=r"PyTorch changed argument y of .* in place"), ti.ad.Tape(loss):
        accumulate(x, y)
        y.detach().mul_(2)
        measure(y, loss)


def test_a_view_of_what_the_tape_wrote_is_refused_if_that_has_a_gradient_of_its_own(interpreter):
    x, y, loss = leaf(uniform(N)), leaf(np.zeros((2, N))), leaf(0.0)
    rows = list(y.unbind())
    with ti.ad.Tape(loss):
        accumulate(x, rows[1])
        accumulate(rows[1], rows[0])
        measure(rows[0], loss)
        with pytest.raises(pullback.GradientError, match="y shares memory with another tensor that a kernel has"):
            measure(y.view(-1)[N - 1 : N], loss)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: torch.zeros(4, 2)[:, 0], r"has shape \(4,\) and strides \(2,\) but must be contiguous"),
        (lambda: torch.zeros(4, dtype=torch.bfloat16), "holds torch.bfloat16 but must hold"),
        (lambda: torch.zeros(4, device="meta"), "is on meta but kernels run on the CPU"),
        (lambda: torch.zeros(4).to_sparse(), "is a sparse or nested tensor"),
    ],
)
def test_a_tensor_that_cannot_be_used_in_place_is_refused(interpreter, make, text):
    with pytest.raises((TypeError, ValueError), match=f"argument x of kernel accumulate {text}"):
        accumulate(make(), torch.zeros(4))


def test_a_bad_loss_is_refused(interpreter):
    for loss, text in [(torch.zeros(()), "requires_grad=True"), (leaf([1.0, 2.0]), "has 2 numbers but must be one")]:
        with pytest.raises(RuntimeError, match=text), ti.ad.Tape(loss):
            pass


def test_copies_to_and_from_fields(interpreter):
    field = ti.Matrix.field(2, 1, ti.f32, (3, 4), needs_grad=True)
    values = torch.rand(2, 4, 3, requires_grad=True).permute(2, 1, 0)
    field.from_torch(values)
    field.grad.from_torch(values.bfloat16().unsqueeze(-1))
    assert_close(field.to_torch(), values)
    assert_close(field.grad.to_torch("cpu", keep_dims=True), values.bfloat16().float().unsqueeze(-1))
    with pytest.raises(ValueError, match=r"from_torch: the tensor has shape \(4, 2\) but a field needs \(3, 4, 2\)"):
        field.from_torch(values[0])
    with pytest.raises(TypeError, match="is of type ndarray but must be a tensor"):
        field.from_torch(np.zeros((3, 4, 2)))
