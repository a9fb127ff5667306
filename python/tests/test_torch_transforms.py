"""`pullback.torch.differentiable` under PyTorch's transforms and to higher orders, against the same in PyTorch."""

import copy
import gc
import math
import weakref

import numpy as np
import pytest
import torch
from support import uniform, use_engine
from torch import func
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch_cases import QUIET
from torch_twins import STEPS, TWINS, Array, N, Springs, plain_push, plain_springs, push

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = QUIET


@pytest.fixture(autouse=True)
def _runtime():
    ti.init(default_fp=ti.f64)
    torch.manual_seed(0)
    yield
    ti.reset()


def numbers(*shape, seed=0):
    return torch.tensor(uniform(shape, seed))


X, PUSHES, XS, MANY_PUSHES = numbers(N), numbers(STEPS, seed=1), numbers(3, N, seed=2), numbers(STEPS, 2, seed=3)
XS[:2, 0] = torch.tensor([-0.5, 0.5])
BOTH = (0, 1)


def total(f):
    return lambda *inputs: (f(*inputs) * XS[2]).sum()


def with_duals(f):
    with forward_ad.dual_level(), torch.no_grad():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(X, XS[0]), PUSHES)))


def backward_through(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(f(x).square().sum(), x)


def mapped_backward(f):
    y = f(x := X.clone().requires_grad_(), PUSHES)
    return torch.vmap(lambda seed: torch.autograd.grad(y, x, seed, retain_graph=True))(XS)


def penalty(f):
    inputs = [each.clone().requires_grad_() for each in (X, PUSHES)]
    y = f(*inputs).square().sum()
    slopes = torch.autograd.grad(y, inputs, create_graph=True)
    return torch.autograd.grad(y + sum(each.square().sum() for each in slopes), inputs)


FIRST_ORDER = {
    "grad": lambda f: func.grad_and_value(total(f), BOTH)(X, PUSHES),
    "jvp": lambda f: func.jvp(f, (X, PUSHES), (XS[0], MANY_PUSHES[:, 0])),
    "duals": with_duals,
    "jacrev": lambda f: func.jacrev(f, BOTH)(X, PUSHES),
    "jacfwd": lambda f: func.jacfwd(f, BOTH)(X, PUSHES),
    "vmap": lambda f: torch.vmap(torch.vmap(f, (0, None)), (None, 1))(XS, MANY_PUSHES),
    "vmap of grad": lambda f: torch.vmap(func.grad(total(f), BOTH), (0, None))(XS, PUSHES),
    "backward through vmap": lambda f: backward_through(lambda xs: torch.vmap(f, (0, None))(xs, PUSHES), XS),
    "vmap of backward": mapped_backward,
    "vectorized": lambda f: functional.jacobian(f, (X, PUSHES), vectorize=True),
    "vectorized forward": lambda f: functional.jacobian(f, (X, PUSHES), vectorize=True, strategy="forward-mode"),
    "make_fx": lambda f: make_fx(lambda x, p: f(x, p))(XS[0], PUSHES + 1)(XS[1], PUSHES),
    "make_fx of grad": lambda f: make_fx(func.grad(total(f), BOTH))(XS[0], PUSHES + 1)(XS[1], PUSHES),
    "make_fx of backward": lambda f: make_fx(lambda x: backward_through(lambda y: f(y, PUSHES), x))(XS[0])(XS[1]),
    "backward through a graph": lambda f: backward_through(make_fx(lambda x: f(x, PUSHES))(XS[0]), XS[1]),
    "jacfwd of a graph": lambda f: func.jacfwd(make_fx(lambda x: f(x, PUSHES))(XS[0]))(XS[1]),
}
HIGHER_ORDER = {
    "hessian": lambda f: func.hessian(total(f), BOTH)(X, PUSHES),
    "jacrev twice": lambda f: func.jacrev(func.jacrev(total(f), BOTH), BOTH)(X, PUSHES),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(total(f)), BOTH)(X, PUSHES),
    "jacrev of jacfwd": lambda f: func.jacrev(func.jacfwd(total(f)), BOTH)(X, PUSHES),
    "forward over reverse": lambda f: func.jvp(func.grad(total(f)), (X, PUSHES), (XS[0], PUSHES)),
    "penalty": penalty,
    "vectorized hessian": lambda f: functional.hessian(total(f), (X, PUSHES), vectorize=True),
    "hvp": lambda f: functional.hvp(lambda x: total(f)(x, PUSHES), X, XS[0]),
}


def assert_alike(program, names):
    ours, theirs = TWINS[program]()
    for name in names:
        transform = (FIRST_ORDER | HIGHER_ORDER)[name]
        assert_close(transform(ours), transform(theirs), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", FIRST_ORDER | HIGHER_ORDER)
def test_each_transform(name):
    assert_alike("a_network_in_the_loop", [name])


@pytest.mark.parametrize("program", TWINS)
def test_each_kind_of_program(program):
    assert_alike(program, ["jvp", "vmap of grad", "vectorized", "make_fx of grad", "penalty", "forward over reverse"])


def test_on_the_gpu(monkeypatch):
    use_engine(monkeypatch, "cuda")
    ti.init(default_fp=ti.f64)
    assert_alike("state_by_time_and_ndarrays", ["jvp", "vmap of grad", "make_fx"])
    assert_alike("fields", ["penalty"])


def leaves():
    return X.clone().requires_grad_(), PUSHES.clone().requires_grad_()


@pytest.mark.parametrize("program", ["views", "a_network_in_the_loop"])
def test_pytorchs_own_checks(program):
    ours, _ = TWINS[program]()
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(ours, leaves(), check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(ours, leaves(), check_fwd_over_rev=True, **options)


def test_a_third_derivative():
    def third(f):
        x = X.clone().requires_grad_()
        y = total(f)(x, PUSHES)
        for direction in XS:
            y = torch.autograd.grad(y, x, create_graph=True)[0] @ direction
        return y

    ours, theirs = TWINS["a_network_in_the_loop"]()
    assert_close(third(ours), third(theirs))


def test_a_second_derivative_after_everything_has_changed():
    def run(f, change):
        x, pushes = leaves()
        given = x * 1, pushes * 1
        y = f(*given).square().sum()
        change(*given)
        return torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0].square().sum(), (x, pushes))

    springs = Springs()

    @differentiable
    def ours(x, pushes):
        springs.start(x)
        for t in range(STEPS):
            springs.step(t, pushes)
        return springs.position()

    def change(x, pushes):
        x.zero_(), pushes.zero_()
        springs.gain[None] = 7
        springs.state.fill(5), springs.state.grad.fill(6), springs.state.dual.fill(8)

    assert_close(run(ours, change), run(plain_springs, lambda *_: None))
    planes = springs.state, springs.state.grad, springs.state.dual, springs.gain
    assert [np.unique(each.to_numpy()).tolist() for each in planes] == [[5], [6], [8], [7]]


class Controlled(torch.nn.Module):
    def __init__(self, uses_kernels):
        super().__init__()
        self.network, self.gains = torch.nn.Linear(N, N), torch.nn.Parameter(torch.rand(STEPS))
        self.uses_kernels = uses_kernels

    @differentiable
    def forward(self, x):
        states = torch.zeros(2, N, dtype=torch.float64)
        for t in range(STEPS):
            if self.uses_kernels:
                push(t, self.gains, self.network(x), states[t % 2])
            x = states[t % 2].clone() if self.uses_kernels else plain_push(t, self.gains, self.network(x))
        return x


def test_an_ensemble_of_modules():
    weights, _ = func.stack_module_state([Controlled(True).double() for _ in range(2)])

    def gradients(model):
        return torch.vmap(func.grad(lambda these: func.functional_call(model, these, X).sum()))(weights)

    assert_close(gradients(Controlled(True)), gradients(Controlled(False)))


def split_simulation():
    springs = Springs()
    start, position = differentiable(springs.start), differentiable(springs.position)

    def simulate(x, pushes):
        start(x)
        for t in range(STEPS):
            differentiable(springs.step)(t, pushes)
        return position()

    return simulate


@pytest.mark.parametrize("name", ["grad", "jvp", "duals", "vmap of grad", "make_fx", "make_fx of grad"])
def test_fields_pass_from_call_to_call_under_one_transform(name):
    assert_close(FIRST_ORDER[name](split_simulation()), FIRST_ORDER[name](plain_springs))


def test_a_launch_between_two_such_calls_is_refused():
    springs = Springs()

    def simulate(x):
        differentiable(springs.start)(x)
        springs.step(0, np.ones(1))
        return differentiable(springs.position)()

    with pytest.raises(pullback.Unsupported, match="changed between two calls"):
        func.jacfwd(simulate)(X)
    assert_close(FIRST_ORDER["jvp"](split_simulation()), FIRST_ORDER["jvp"](plain_springs))


def test_a_transform_inside_the_function():
    springs, (energy, plain_energy) = Springs(), TWINS["fields"]()

    def pull(f, x, push):
        return func.grad(total(f))(x, PUSHES).tanh().mean() * push + torch.vmap(f, (0, None))(XS * x, PUSHES).mean()

    @differentiable
    def ours(x, pushes):
        springs.start(x)
        for t in range(STEPS):
            springs.step(0, pull(energy, springs.position(), pushes[t]).sin()[None])
        return springs.position()

    def theirs(x, pushes):
        return plain_springs(x, pushes, lambda x, push: pull(plain_energy, x, push).sin())

    assert_close(*(backward_through(lambda x, f=f: f(x, PUSHES), X) for f in (ours, theirs)))


def test_forces_from_autograd_inside_the_function():
    def simulate(energy, x):
        for _ in range(2):
            x = x - 0.1 * torch.autograd.grad(energy(x, PUSHES).sum(), x, create_graph=True)[0].tanh()
        return x

    ours, theirs = TWINS["fields"]()
    found = backward_through(lambda x: differentiable(simulate)(ours, x), X)
    assert_close(found, backward_through(lambda x: simulate(theirs, x), X))


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap of grad", "penalty", "hessian"])
def test_no_grad_cuts_reverse_mode_alone(name):
    @differentiable
    def ours(x, pushes):
        cut, out = torch.zeros_like(x), torch.zeros_like(x)
        with torch.no_grad():
            push(0, pushes, x, cut)
        push(1, pushes, cut * x, out)
        return out

    def theirs(x, pushes):
        with torch.no_grad():
            cut = plain_push(0, pushes, x)
        return plain_push(1, pushes, cut * x)

    transform = (FIRST_ORDER | HIGHER_ORDER)[name]
    assert_close(transform(ours), transform(theirs))


@ti.kernel
def jitter(x: Array, out: Array):
    for i in x:
        out[i] = x[i] ** 2 * ti.random()


@differentiable
def noisy(x):
    jitter(x, out := torch.zeros_like(x))
    return out


def test_derivatives_have_the_random_numbers_of_their_value():
    slope, y = func.jacfwd(lambda x: (noisy(x),) * 2, has_aux=True)(X)
    assert_close(slope.diagonal(), 2 * y / X)
    y = noisy(x := X.clone().requires_grad_())
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * y / X**2)


def test_random_numbers_under_vmap_and_in_a_graph():
    def slope_and_value(x):
        return func.grad(lambda x: ((y := noisy(x)).sum(), y), has_aux=True)(x)

    batch = X.expand(2, N)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(noisy)(batch)
    assert_close(*torch.vmap(noisy, randomness="same")(batch))
    graph = make_fx(slope_and_value)(X)
    runs = [torch.stack(pair) for pair in zip(graph(X), graph(X), strict=True)]
    for slopes, values in (torch.vmap(slope_and_value, randomness="different")(batch), runs):
        assert (values[0] != values[1]).all()
        assert_close(slopes, 2 * values / X)


def test_a_graph_reads_and_writes_fields_each_time():
    total, gain = ti.field(float, N), ti.field(float, ())

    @ti.kernel
    def add(x: Array):
        for i in x:
            total[i] += gain[None] * x[i]

    gain[None] = 1
    graph = make_fx(differentiable(lambda x: (add(x), total.to_torch())[1]))(X)
    gain[None] = 2
    assert_close(graph(XS[0]), X + 2 * XS[0])
    assert_close(total.to_torch(), X + 2 * XS[0])
    twin = copy.deepcopy(graph)
    del graph
    gc.collect()
    with pytest.raises(pullback.Unsupported, match="only while the original lives"):
        twin(X)


def test_python_must_not_depend_on_a_batch():
    values, sign, constant = ti.field(float, N), ti.field(int, ()), ti.field(int, ())

    @ti.kernel
    def classify() -> int:
        sign[None] = int(values[0] > 0)
        return sign[None]

    def choosing(choose):
        @differentiable
        def f(x):
            values.from_torch(x)
            return values.to_torch() * (2 if choose() else 3)

        return f

    @ti.ad.no_grad
    def by_element():
        store_sign()
        return sign[None]

    @ti.kernel
    def store_sign():
        sign[None] = int(values[0] > 0)

    for choose in (classify, by_element, lambda: values[0] * 2 > 0, lambda: values.to_numpy()[0] > 0):
        f = choosing(choose)
        assert_close(func.grad(lambda x, f=f: f(x).sum())(XS[0]), torch.full_like(X, 3))
        with pytest.raises(pullback.Unsupported, match="Python looked at"):
            torch.vmap(f)(XS)
        with pytest.raises(pullback.Unsupported, match="Python looked at"):
            make_fx(f)(XS[0])(XS[1])
    assert_close(torch.vmap(choosing(lambda: constant[None]))(XS), 3 * XS)


def test_what_would_be_wrong_is_refused_and_the_next_call_works(monkeypatch):
    values, outside = ti.field(float, N), torch.zeros(N, dtype=torch.float64)

    @ti.kernel
    def scale(factor: float):
        for i in values:
            values[i] *= factor

    def around(action):
        return differentiable(lambda x: (values.from_torch(x), action(x), values.to_torch())[-1])

    def stripping(x):
        scale(math.exp(values[0]))

    def mapped(f):
        return torch.vmap(f)(XS)

    def forward(f):
        return func.jvp(f, (X,), (X,))

    def reverse(f):
        return func.jacrev(f)(X)

    def traced(f):
        return make_fx(lambda x: f(x))(X)

    on_host = ti.ad.grad_replaced(lambda x: values.from_numpy(values.to_numpy() ** 2))
    in_torch = ti.ad.grad_replaced(lambda x: values.from_torch(values.to_torch() ** 2))
    for function, transforms, message in [
        (around(stripping), (forward, reverse), "lost its derivative"),
        (around(lambda x: scale(x[0])), (mapped, forward, reverse, traced), "passed by value"),
        (around(lambda x: push(0, PUSHES, x, outside)), (mapped,), "no batch and cannot become one"),
        (around(lambda x: push(0, PUSHES, x, np.zeros(N))), (mapped, traced), "which is no tensor"),
        (around(on_host), (forward,), "which has a custom gradient"),
        (around(in_torch), (forward, mapped), "PyTorch works on a kernel's tensor"),
        (lambda x: push(0, PUSHES, x, x * 1), (mapped, forward, reverse, traced), "only inside a pullback.torch"),
        (values.from_torch, (mapped, forward, reverse, traced), "only inside a pullback.torch"),
    ]:
        for transform in transforms:
            with pytest.raises(pullback.Error, match=message):
                transform(function)
    # Newer PyTorch has no `jit.trace`.
    with monkeypatch.context() as patch, pytest.raises(pullback.Unsupported, match="trace with make_fx"):
        patch.setattr(torch.jit, "is_tracing", lambda: True)
        around(lambda x: None)(X)
    assert_close(reverse(around(lambda x: scale(torch.tensor(2.0)))), 2 * torch.eye(N, dtype=torch.float64))


def test_what_cannot_run_again_keeps_its_first_derivative():
    values, energy = ti.field(float, N, needs_grad=True), ti.field(float, (), needs_grad=True)

    @ti.kernel
    def measure():
        for i in values:
            energy[None] += values[i] ** 4

    @differentiable
    def force(x):
        values.from_torch(x)
        with ti.ad.Tape(energy):
            measure()
        return values.grad.to_torch()

    (slope,) = torch.autograd.grad(force(x := X.clone().requires_grad_()).sum(), x, create_graph=True)
    assert_close(slope, 12 * X**2)
    for attempt in (slope.sum().backward, lambda: torch.vmap(force)(XS)):
        with pytest.raises(pullback.Error, match="it opens a tape"):
            attempt()


@pytest.mark.parametrize("how", ["create_graph", "vmap"])
def test_state_from_an_earlier_graph_is_still_refused(how):
    springs = Springs()
    advance = differentiable(lambda pushes: (springs.step(0, pushes), springs.position())[1])
    differentiable(springs.start)(leaves()[0])
    pushes = MANY_PUSHES.clone().requires_grad_()
    y = torch.vmap(advance, 1)(pushes) if how == "vmap" else advance(pushes[:, 0])
    with pytest.raises(pullback.GradientError, match="held on entry"):
        y.sum().backward(create_graph=how == "create_graph", inputs=None)


def test_graphs_of_second_derivatives_are_freed_without_the_collector():
    def node_behind(node):
        return node if hasattr(node, "recording") else node_behind(node.next_functions[0][0])

    ours, _ = TWINS["a_network_in_the_loop"]()
    penalty(ours)
    gc.disable()
    try:
        y = ours(*(inputs := leaves()))
        chain = weakref.ref(node_behind(y.grad_fn).recording.chain)
        slope = torch.autograd.grad(y.sum(), inputs[1], create_graph=True)
        del y, slope
        assert chain() is None
    finally:
        gc.enable()
