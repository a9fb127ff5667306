"""PyTorch's operators between launches, on a tape and in forward mode, against the same programs in PyTorch alone."""

import numpy as np
import pytest
import torch
from support import assert_values, field_of, uniform
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close
from torch_cases import QUIET
from torch_kernels import Array, wave

import pullback
import pullback.taichi as ti

pytestmark = QUIET

N = 3


def leaf(*shape, seed=0):
    return torch.tensor(uniform(shape, seed), requires_grad=True)


@ti.kernel
def push(state: Array, force: Array):
    for i in state:
        state[i] = ti.sin(state[i]) + force[i] ** 2


@ti.kernel
def measure(x: Array, loss: Array):
    for i in x:
        loss[None] += (i + 1) * x[i] ** 2


def measured(x):
    return (torch.arange(1, len(x) + 1) * x**2).sum()


@pytest.mark.parametrize("memory_limit", [None, 4000])
def test_a_network_in_the_loop(engine, memory_limit):
    torch.manual_seed(0)
    network, steps = torch.nn.RNNCell(N, N).double(), 12
    start, loss = leaf(N), leaf()
    state, hidden = start, None
    for _ in range(steps):
        hidden = network(state, hidden)
        state = state.sin() + (hidden / 2) ** 2
    expected = torch.autograd.grad(measured(state), [start, *network.parameters()])

    state, hidden = leaf(N), None
    with ti.ad.Tape(loss, memory_limit=memory_limit):
        for _ in range(steps):
            hidden = network(state.clone(), hidden)
            push(state, hidden / 2)
        measure(state, loss)
    assert_close([state.grad, *(each.grad for each in network.parameters())], list(expected))


def test_a_long_recurrence_visits_each_node_a_few_times(interpreter):
    """PyTorch's engine would visit all the earlier steps at each one."""
    torch.manual_seed(0)
    network, steps, visits = torch.nn.GRUCell(N, N).double(), 120, []

    def simulate(state, advance):
        hidden = None
        for t in range(steps):
            hidden = network(state.clone(), hidden)
            if t == 0:
                hidden.grad_fn.register_hook(lambda *_: visits.append(1))
            force = (hidden.float() * torch.ones(2, 1)).sum(0).double()
            force.register_hook(lambda gradient: None if gradient is None else 2 * gradient)
            if t == steps - 2:
                force.grad_fn.register_prehook(lambda parts: None if parts[0] is None else (3 * parts[0],))
            state = advance(state, force / 4)
        return state

    start, loss = leaf(N), leaf()
    y = measured(simulate(start, lambda state, force: state.sin() + force**2))
    expected = torch.autograd.grad(y, list(network.parameters()))
    visits.clear()
    with ti.ad.Tape(loss):
        measure(simulate(start, lambda state, force: (push(state, force), state)[1]), loss)
    assert_close([each.grad for each in network.parameters()], list(expected), rtol=1e-5, atol=1e-9)
    assert len(visits) < 60


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x * 1], ids=["leaf", "computed"])
def test_views_that_are_made_inside_meet_in_their_base(engine, make):
    given, loss = leaf(4, N), leaf()
    (expected,) = torch.autograd.grad(measured(torch.cat([given[0], given[0].sin(), given[2], given[3]])), given)
    expected += torch.autograd.grad(measured(given[0].sin().sin()), given)[0]
    for count in (1, 2):
        given.data.copy_(leaf(4, N))
        with ti.ad.Tape(loss):
            states = make(given)
            wave(states[0], states[1])
            measure(states.view(-1), loss)
            wave(states[1], states[2])
            measure(states[2], loss)
        assert_close(given.grad, count * expected)


def test_a_change_in_place_that_pytorch_can_differentiate(interpreter):
    x, gain, loss = leaf(N), leaf(N, seed=1), leaf()
    with ti.ad.Tape(loss):
        y = x * 1
        y.retain_grad()
        push(y, x)
        y.mul_(3).add_(gain)
        measure(y, loss)
    assert_close(y.grad, 6 * torch.arange(1, N + 1) * y * x.cos())
    assert_close((x.grad, gain.grad), torch.autograd.grad(measured(3 * (x.sin() + x**2) + gain), (x, gain)))


def test_a_tensor_that_crosses_into_a_custom_call(interpreter):
    replaced = ti.ad.grad_replaced(measure)
    ti.ad.grad_for(replaced)(measure.grad)
    x, loss = leaf(N), leaf()
    with ti.ad.Tape(loss):
        replaced(x.exp(), loss)
        ti.ad.no_grad(measure)(y := x.cos(), loss)
        measure(y, loss)
    assert_close(x.grad, torch.autograd.grad(measured(x.exp()) + measured(x.cos()), x)[0])


@pytest.mark.parametrize("place", ["before", "inside", "inside, then cleared"])
def test_carrying_on_by_hand_counts_once(interpreter, place):
    x, loss = leaf(N), leaf()
    y = x.exp()
    with ti.ad.Tape(loss):
        measure(y := y if place == "before" else x.exp(), loss)
    assert (x.grad is None) == (place == "before")
    if "cleared" in place:
        x.grad = None
    y.backward(y.grad)
    assert_close(x.grad, torch.autograd.grad(measured(x.exp()), x)[0])


def test_what_would_lose_a_gradient_on_a_tape_is_refused(interpreter):
    x, y, loss = leaf(N), leaf(N), leaf()
    with pytest.raises(pullback.GradientError, match="a kernel overwrote y before any was given"), ti.ad.Tape(loss):
        doubled = 2 * y
        wave(x, y)
        measure(doubled, loss)
    with pytest.raises(pullback.GradientError, match="PyTorch changed the loss in place"), ti.ad.Tape(loss):
        measure(x, loss)
        with torch.no_grad():
            loss /= 10
    with ti.ad.Tape(loss):
        measure(doubled := 2 * x, loss)
    with pytest.raises(pullback.GradientError, match="has carried its gradient back already"):
        doubled.backward(doubled.grad / 2)


def test_no_grad_inside_a_tape_cuts_tensors_and_around_it_nothing(interpreter):
    x, y, loss = leaf(N), leaf(N, seed=1), leaf()
    with ti.ad.Tape(loss):
        with torch.no_grad():
            measure(x, loss)
            measure(y, loss)
        measure(x, loss)
    assert y.grad is None
    with torch.no_grad(), ti.ad.Tape(loss):
        measure(y, loss)
    assert_close((x.grad, y.grad), torch.autograd.grad(measured(x) + measured(y), (x, y)))


def test_a_tensor_with_a_gradient_does_not_hide_a_copy_that_lost_one(interpreter):
    x, loss, field = leaf(N), leaf(), ti.field(ti.f64, N, needs_grad=True)
    with pytest.raises(pullback.GradientError, match="made from what to_torch gave"), ti.ad.Tape(loss):
        field.from_torch(x)
        measure(field.to_torch() * x, loss)
    with pytest.raises(pullback.GradientError, match="made from what a kernel stored in y"), ti.ad.Tape(loss):
        wave(x, y := torch.zeros_like(x))
        measure(y + x, loss)
    x.grad = None
    with ti.ad.Tape(loss):
        field.from_torch(x)
        with torch.no_grad():
            copy = field.to_torch()
        measure(copy * x, loss)
    assert_close(x.grad, torch.autograd.grad(measured(x.detach() * x), x)[0])


def test_from_torch_on_a_tape(engine, retain_grad):
    points, loss = ti.Vector.field(2, ti.f64, N, offset=-1, needs_grad=True), field_of(0.0)

    @ti.kernel
    def gather():
        for i in points:
            loss[None] += (i + 2) * points[i].norm_sqr()

    x, weights = leaf(2, N), torch.arange(1, N + 1)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        points.from_torch(x.T)
        gather()
        points.from_torch(x.T.exp())
        gather()
    assert_values(points, x.T.exp().detach().numpy())
    assert_values(points.grad, (2 * weights * x).T.detach().numpy())
    assert_close(x.grad, 2 * weights * (x + (2 * x).exp()))


@pytest.mark.parametrize("length", [1, N])
@pytest.mark.parametrize(
    "rescale",
    [lambda x: clip_grad_norm_(x, 1e-3), lambda x: clip_grad_norm_(x, 1e3), lambda x: clip_grad_value_(x, 0.5)],
    ids=["norm", "large_norm", "value"],
)
def test_clipping_makes_no_seed(interpreter, rescale, length):
    x, force, loss = leaf(length), leaf(length, seed=1), leaf()
    expected = torch.autograd.grad(measured(x.sin() + force**2), (x, force))
    for _ in range(3):
        before = [0 if each.grad is None else each.grad.clone() for each in (x, force)]
        x.data.copy_(leaf(length))
        with ti.ad.Tape(loss):
            push(x, force)
            measure(x, loss)
        assert_close((x.grad - before[0], force.grad - before[1]), expected)
        rescale([x, force])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_tensor_may_be_seeded_for_each_tape(interpreter, in_place):
    @ti.kernel
    def add(x: Array, y: Array):
        for i in x:
            y[i] += x[i] ** 2

    x, y, loss = leaf(N), leaf(N), leaf()
    for seed in (1, 1, 2):
        weights, x.grad = leaf(N, seed=seed).detach(), None
        y.grad = y.grad.copy_(weights) if in_place and y.grad is not None else weights.clone()
        with ti.ad.Tape(loss):
            add(x, y)
        assert_close(x.grad, 2 * x * weights)


def test_a_kernel_may_seed_a_tensor_before_each_tape(interpreter):
    @ti.kernel
    def seed(y: Array):
        for i in y:
            y.grad[i] = i + 1

    x, y, loss = leaf(N), leaf(N), leaf()
    for count in (1, 2):
        seed(y)
        with ti.ad.Tape(loss):
            wave(x, y)
        assert_close(x.grad, count * torch.arange(1, N + 1) * x.cos())


def test_a_gradient_that_is_part_seed_is_refused(interpreter):
    x, loss = leaf(N), leaf()
    with ti.ad.Tape(loss):
        wave(x, x)
        measure(x, loss)
    x.grad[0] = -100
    with pytest.raises(pullback.GradientError, match="cannot tell seeds from that result"), ti.ad.Tape(loss):
        wave(x, x)


def test_forward_mode_through_a_tensor(engine):
    x, copy, loss, work = field_of(uniform(N)), field_of(np.zeros(N)), field_of(0.0), leaf(N)

    @ti.kernel
    def spread(work: Array):
        for i in x:
            work[i] = x[i] ** 3

    @ti.kernel
    def gather(work: Array):
        for i in x:
            loss[None] += work[i] + copy[i]

    with ti.ad.FwdMode(loss, x, seed=np.ones(N)):
        spread(work)
        copy.from_torch(work)
        gather(work)
        gather(leaf(N) * 2)
    assert_values(loss.dual, 9 * (uniform(N) ** 2).sum())
    assert work.grad is None
    for use, text in [
        (lambda: gather(2 * work), "cannot follow PyTorch's operators"),
        (lambda: gather((2 * work)[:]), "cannot follow PyTorch's operators"),
        (lambda: copy.from_torch(2 * work), "cannot follow PyTorch's operators"),
        (lambda: gather(work[:]), "shares memory"),
        (lambda: (work.detach().mul_(2), gather(work)), "in place"),
    ]:
        with pytest.raises(pullback.GradientError, match=text), ti.ad.FwdMode(loss, x, seed=np.ones(N)):
            spread(work)
            use()
