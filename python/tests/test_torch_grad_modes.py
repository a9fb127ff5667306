"""Grad modes, hidden readers, state and checkpointing in `pullback.torch.differentiable`."""

import threading

import pytest
import torch
from support import uniform
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_cases import QUIET
from torch_kernels import Array, wave

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = [QUIET, pytest.mark.usefixtures("interpreter")]

N = 3


def leaf(seed=0):
    return torch.tensor(uniform(N, seed), requires_grad=True)


def gradient(function, x=None):
    x = leaf() if x is None else x
    return torch.autograd.grad((function(x) * torch.arange(1, N + 1)).sum(), x)[0]


def sine(x):
    wave(x, y := torch.zeros(N, dtype=x.dtype))
    return y


class Spring:
    def __init__(self):
        self.x, self.y, self.stiffness = (ti.field(ti.f64, N) for _ in range(3))
        self.x.fill(1)
        self.stiffness.fill(1)

    @ti.kernel
    def observe(self):
        for i in self.x:
            self.y[i] = self.stiffness[i] * self.x[i] ** 2

    @ti.kernel
    def push(self, force: Array):
        for i in self.x:
            self.x[i] *= force[i]

    @differentiable
    def advance(self, force):
        self.push(force)
        return self.x.to_torch()

    @differentiable
    def look(self):
        self.observe()
        return self.y.to_torch()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_launch_under_an_inner_no_grad_gives_constants(mode):
    def program(sine, x):
        y = sine(x)
        with mode():
            target = sine(y) + sine(torch.stack([x, x], 1)[:, 0])
            assert not target.requires_grad
        return sine(y) * target.clone()

    assert_close(gradient(differentiable(lambda x: program(sine, x))), gradient(lambda x: program(torch.sin, x)))


def test_no_grad_cuts_a_launch_on_fields_that_was_seen_before():
    spring = Spring()

    @differentiable
    def program(x):
        spring.x.from_torch(x)
        results = []
        for is_enabled in (True, True, False, True, False):
            with torch.set_grad_enabled(is_enabled):
                spring.observe()
            results.append(spring.y.to_torch())
        return sum(results)

    assert_close(gradient(program), gradient(lambda x: 3 * x**2))


def test_a_parameter_may_be_updated_under_an_inner_no_grad():
    @differentiable
    def program(x):
        with torch.no_grad():
            wave(x, x)
            wave(x, columns[:, 1])
        return sine(x)

    x, columns = leaf(), torch.zeros(N, 2)
    assert_close(gradient(program, x), torch.arange(1, N + 1) * leaf().sin().cos())
    assert_close(columns[:, 1], x.sin().float())
    assert x.grad is None


def test_no_grad_skips_a_custom_gradient():
    replaced = ti.ad.grad_replaced(wave)
    ti.ad.grad_for(replaced)(wave.grad)

    @differentiable
    def program(x):
        replaced(x, y := torch.zeros_like(x))
        with torch.no_grad():
            replaced(y, z := torch.zeros_like(x))
        return y * z

    assert_close(gradient(program), gradient(lambda x: x.sin() * x.sin().sin().detach()))


@pytest.mark.parametrize("is_training", [False, True])
def test_a_force_from_an_inner_backward_pass(is_training):
    def program(sine, x):
        for _ in range(2):
            with torch.enable_grad():
                q = x.detach().requires_grad_()
                (force,) = torch.autograd.grad((sine(q) * q).sum(), q)
            x = sine(x * force)
        return x

    ours, theirs = differentiable(lambda x: program(sine, x)), lambda x: program(torch.sin, x)
    with torch.set_grad_enabled(is_training):
        assert_close(ours(leaf()), theirs(leaf()))
    assert_close(gradient(ours), gradient(theirs))


def on_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(2 * x))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize("make", [torch.zeros_like, torch.cos, lambda x: torch.cat([x, x])[1 : N + 1]])
def test_code_that_reads_an_output_unseen_is_refused(make):
    @differentiable
    def program(x, prepare):
        wave(x, y := make(x))
        return on_a_thread(prepare(y)) + y

    with pytest.raises(pullback.GradientError, match=r"(?s)a kernel wrote y.*clone.*test_torch_grad_modes\.py"):
        gradient(lambda x: program(x, lambda y: y))
    assert_close(gradient(lambda x: program(x, torch.clone)), gradient(lambda x: 3 * x.sin()))


def test_code_that_writes_an_input_unseen_is_refused():
    @differentiable
    def program(x):
        y = sine(h := x * 1)
        thread = threading.Thread(target=lambda: h.mul_(2))
        thread.start()
        thread.join()
        return y

    with pytest.raises(pullback.GradientError, match="argument x of kernel wave was changed in place by code that"):
        program(leaf())


def test_state_from_an_earlier_call_is_refused_until_it_is_replaced():
    def refused():
        return pytest.raises(
            pullback.GradientError, match=r"(?s)x held on entry, which an earlier call.*grad_modes\.py"
        )

    spring, x = Spring(), leaf()
    spring.advance(x)
    with refused():
        (spring.look() + x).sum().backward()
    gradient(differentiable(sine))
    spring.x[0] = spring.x[1] = 2
    with refused():
        gradient(spring.advance)
    spring.advance(x)
    for i in range(N):
        spring.x[i] = 2
    assert_close(gradient(spring.advance), gradient(lambda x: 2 * x))
    # After its backward pass, as in truncated training, what a call left is a constant.
    assert_close(gradient(spring.advance), gradient(lambda x: 2 * x.detach() * x))


def test_a_call_that_resets_its_state_owes_nothing_to_the_one_before():
    spring = Spring()

    @differentiable
    def restart(x):
        spring.x.from_torch(torch.ones(N))
        spring.look().max()
        return spring.advance(x)

    restart(leaf())
    assert not restart(leaf().detach()).requires_grad
    restart(leaf())
    assert_close(gradient(restart), gradient(lambda x: x))


def test_from_torch_before_the_call():
    spring, k = Spring(), leaf()
    spring.stiffness.from_torch(k)
    assert_close(gradient(spring.advance), gradient(lambda x: x))
    with pytest.raises(pullback.GradientError, match=r"stiffness held on entry, which from_torch copied"):
        (spring.look() + k).sum().backward()
    fixed = ti.field(ti.f64, N, needs_grad=False)
    fixed.from_torch(k)
    assert_close(gradient(differentiable(lambda x: fixed.to_torch() * x)), gradient(lambda x: k.detach() * x))
    spring.stiffness.from_torch(k.detach())
    assert not spring.look().requires_grad
    with torch.no_grad():
        spring.stiffness.from_torch(k)
    assert not spring.look().requires_grad


@ti.kernel
def jitter(x: Array):
    for i in x:
        x[i] *= 1 + ti.random(ti.f64)


@differentiable
def noisy(x):
    jitter(y := torch.nn.functional.dropout(x, 0.01) * 1)
    return y


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_random_numbers(reentrant):
    torch.manual_seed(0)
    x, seen = leaf(), []
    for _ in range(2):
        x.grad = None
        samples = [checkpoint(lambda x: (noisy(x) * noisy(x)).square(), x, use_reentrant=reentrant) for _ in range(2)]
        sum(samples).sum().backward()
        assert_close(x.grad, 4 * sum(samples) / x)
        seen += [each[0].item() for each in samples]
    assert len(set(seen)) == 4
    result = checkpoint(lambda x: noisy(x).square(), x, use_reentrant=reentrant, preserve_rng_state=False)
    with pytest.raises(pullback.GradientError, match="cannot tell which it drew"):
        result.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_refuses_a_call_that_does_not_repeat(reentrant):
    spring = Spring()
    result = checkpoint(lambda x: spring.advance(x).square(), leaf(), use_reentrant=reentrant)
    with pytest.raises(pullback.GradientError, match="fields that have changed meanwhile"):
        result.sum().backward()


def test_checkpointing_inside_the_function():
    def program(inner, x):
        return checkpoint(inner, sine(x).exp(), use_reentrant=True) * x

    x = leaf()
    result = differentiable(program)(noisy, x)
    result.sum().backward()
    assert_close(x.grad, result * (x.cos() + 1 / x))
    with pytest.raises(pullback.GradientError, match="make the checkpointed function differentiable too"):
        differentiable(program)(sine, x)
