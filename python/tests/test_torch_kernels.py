"""`pullback.torch.differentiable`, against the same computations in PyTorch."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from support import uniform, use_engine
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_cases import QUIET

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = QUIET

N, STEPS = 21, 6
Array = ti.types.ndarray()


@pytest.fixture(autouse=True, params=["interpreter", "16_lanes"])
def _runtime(request, monkeypatch):
    use_engine(monkeypatch, request.param)
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


def leaf(*shape, seed=0):
    return torch.tensor(uniform(shape, seed), requires_grad=True)


def gradients(output, *inputs, **options):
    return torch.autograd.grad(output, inputs, torch.tensor(uniform(output.shape, 9)).to(output.dtype), **options)


def assert_alike(ours, theirs, *inputs):
    output, expected = ours(*inputs), theirs(*inputs)
    assert_close(output, expected)
    assert_close(gradients(output, *inputs), gradients(expected, *inputs))


@ti.kernel
def multiply(a: Array, b: Array, out: Array):
    for i in ti.grouped(a):
        out[i] = a[i] * ti.sin(b[i])


@differentiable
def product(a, b):
    out = torch.empty(a.shape, dtype=a.dtype)
    multiply(a, b, out)
    return out


def plain_product(a, b):
    return a * b.sin()


def plain_simulation(start, pushes):
    x, v = start, torch.zeros_like(start)
    for push in pushes:
        v = v + push * torch.sin(x.roll(1) - x)
        x = x + 0.1 * v * v
    return x


class Simulation:
    """Its state is updated in place, in fields that nobody gave a gradient."""

    def __init__(self):
        self.x, self.v = ti.field(float, N), ti.field(float, N)

    @ti.kernel
    def step(self, t: int, pushes: Array):
        for i in self.x:
            self.v[i] += pushes[t] * ti.sin(self.x[(i - 1) % N] - self.x[i])
        for i in self.x:
            self.x[i] += 0.1 * self.v[i] ** 2

    @differentiable
    def __call__(self, start, pushes):
        self.x.from_torch(start)
        self.v.fill(0)
        for t in range(len(pushes)):
            self.step(t, pushes)
        return self.x.to_torch()


def test_one_kernel():
    assert_alike(product, plain_product, leaf(3, N), leaf(3, N, seed=1))
    assert torch.autograd.gradcheck(product, (leaf(4), leaf(4, seed=1)))


def test_a_simulation_is_one_node_and_leaves_the_fields_alone():
    simulation, inputs = Simulation(), (leaf(N), leaf(STEPS))
    # Compiled before the fields have gradients.
    simulation.step(0, np.ones(STEPS))
    assert_alike(simulation, plain_simulation, *inputs)
    assert_close(simulation.x.to_torch(), plain_simulation(*inputs))
    assert not simulation.x.grad.to_numpy().any()
    assert all(each.grad is None for each in inputs)
    node = simulation(*inputs).grad_fn
    assert {type(edge).__name__ for edge, _ in node.next_functions} == {"AccumulateGrad", "NoneType"}


def test_calls_and_backward_passes_in_any_order():
    simulation = Simulation()
    inputs = [(leaf(N, seed=k), leaf(STEPS + k, seed=k)) for k in range(3)]
    outputs = [simulation(*each) for each in inputs]
    simulation.x.fill(5)
    simulation.v.grad.fill(7)
    for k in (1, 0, 2, 1, 0):
        assert_close(
            gradients(outputs[k], *inputs[k], retain_graph=True), gradients(plain_simulation(*inputs[k]), *inputs[k])
        )
    assert (simulation.x.to_numpy() == 5).all()
    assert (simulation.v.grad.to_numpy() == 7).all()
    assert_alike(
        lambda x, p: simulation(simulation(x, p), p),
        lambda x, p: plain_simulation(plain_simulation(x, p), p),
        *inputs[0],
    )


def test_state_that_one_call_leaves_for_the_next_is_refused():
    simulation, pushes = Simulation(), leaf(STEPS)

    @differentiable
    def advance(t):
        simulation.step(t, pushes)
        return simulation.x.to_torch()

    def reset():
        simulation.x.from_numpy(uniform(N))
        simulation.v.fill(0)

    reset()
    first = advance(0)
    reset()
    (first + advance(1)).sum().backward()
    advance(2).sum().backward()
    advance(3)
    with pytest.raises(pullback.GradientError, match=r"[xv] held on entry, which an earlier call computed"):
        advance(4).sum().backward()


def test_a_second_backward_pass_needs_retain_graph():
    output = product(leaf(N), leaf(N)).sum()
    output.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        output.backward()


def test_inputs_and_outputs_may_change_in_place_afterwards():
    def run(function, a, b):
        first, second = a * 1, b * 1
        output = function(first, second)
        first.zero_()
        second.mul_(3)
        return output.mul_(2) + second

    assert_alike(
        lambda a, b: run(product, a, b), lambda a, b: 2 * plain_product(a, b) + 3 * b, leaf(N), leaf(N, seed=1)
    )


def test_pytorch_notices_that_a_kernel_overwrote_what_it_saved():
    @differentiable
    def spoil(x):
        y = x.exp()
        multiply(x, x, y[:])
        return y

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoil(leaf(N)).sum().backward()


def test_a_network_inside_the_time_loop():
    simulation, network = Simulation(), torch.nn.Linear(N, 1).double()

    @differentiable
    def ours(start, *_):
        simulation.x.from_torch(start)
        simulation.v.fill(0)
        seen = []
        for _ in range(STEPS):
            seen.append(simulation.x.to_torch())
            simulation.step(0, network(seen[-1]).tanh())
        return torch.stack(seen)

    def theirs(start, *_):
        x, v, seen = start, 0, []
        for _ in range(STEPS):
            seen.append(x)
            v = v + network(x).tanh() * torch.sin(x.roll(1) - x)
            x = x + 0.1 * v * v
        return torch.stack(seen)

    assert_alike(ours, theirs, leaf(N), *network.parameters())


def test_state_in_tensors_and_their_views():
    @differentiable
    def ours(start):
        states = start.new_zeros(STEPS + 1, N)
        rows = [states[t] for t in range(STEPS + 1)]
        states[0] = start
        for t in range(STEPS):
            multiply(rows[t], start, rows[t + 1])
        multiply(states, states, states)
        return states

    def theirs(start):
        states = torch.stack([start * start.sin() ** t for t in range(STEPS + 1)])
        return plain_product(states, states)

    assert_alike(ours, theirs, leaf(N))


def test_any_strides_and_dtypes_and_the_same_tensor_twice():
    for view in (lambda x: x.T, lambda x: x[:1].expand(5, 5), lambda x: x[::2]):
        assert_alike(lambda x, v=view: product(v(x), v(x)), lambda x, v=view: plain_product(v(x), v(x)), leaf(5, 5))
    assert_alike(lambda x: product(x, x), lambda x: plain_product(x, x), leaf(N))
    assert_alike(lambda x: product(x.detach(), x), lambda x: plain_product(x.detach(), x), leaf(N))
    x = leaf(N).detach().bfloat16().requires_grad_()
    assert_alike(lambda x: product(x, x), lambda x: plain_product(*[x.float()] * 2).bfloat16(), x)

    @differentiable
    def into_a_column(x):
        out = torch.ones(N, 2, dtype=x.dtype)
        multiply(x, x, out[:, 1])
        return out

    assert_alike(into_a_column, lambda x: torch.stack([torch.ones_like(x), plain_product(x, x)], 1), leaf(N))


def test_fields_of_every_kind_and_integer_tensors():
    matrices, total = ti.Matrix.field(2, 1, float, (3, 4), offset=(-1, 5)), ti.field(float, ())

    @ti.kernel
    def gather(picks: Array, counts: Array):
        for k in picks:
            total[None] *= 1.0
            counts[k] = k
        for k in picks:
            total[None] += matrices[picks[k] - 1, 5].norm_sqr()

    @differentiable
    def ours(values, start):
        counts = torch.zeros(1, dtype=torch.int32)
        matrices.from_torch(values)
        total.from_torch(start)
        gather(torch.tensor([2]), counts)
        return matrices.to_torch() * total.to_torch() + counts

    assert_alike(ours, lambda values, start: values * (start + (values[2, 0] ** 2).sum()), leaf(3, 4, 2), leaf())


def test_an_ndarray_as_scratch():
    scratch = ti.ndarray(float, N)

    @differentiable
    def ours(a, b):
        multiply(a, b, scratch)
        multiply(scratch, b, scratch)
        return scratch.to_torch()

    assert_alike(ours, lambda a, b: plain_product(plain_product(a, b), b), leaf(N), leaf(N, seed=1))


def test_custom_gradients_inside():
    replaced = ti.ad.grad_replaced(multiply)

    @ti.ad.grad_for(replaced)
    def swapped(a, b, out):
        multiply.grad(b, a, out)

    @differentiable
    def ours(a, b):
        out = torch.empty_like(a)
        replaced(a, b, out)
        return out

    a, b = leaf(N), leaf(N, seed=1)
    given = a * 1
    output = ours(given, b)
    given.zero_()
    assert_close(output, plain_product(a, b))
    assert_close(gradients(output, a, b), gradients(plain_product(b, a), a, b))


def test_random_numbers_are_those_of_the_forward_pass():
    @ti.kernel
    def scale(x: Array):
        for i in x:
            x[i] *= ti.random()

    x = leaf(N)
    output = differentiable(lambda y: (scale(y), y)[1])(x * 1)
    scale(np.ones(N))
    assert_close(torch.autograd.grad(output.sum(), x)[0], output / x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    simulation, start, pushes = Simulation(), leaf(N), leaf(STEPS)
    checkpoint(lambda x: simulation(x.sin(), pushes).exp(), start, use_reentrant=reentrant).sum().backward()
    expected = torch.autograd.grad(plain_simulation(start.sin(), pushes).exp().sum(), (start, pushes))
    assert_close((start.grad, pushes.grad), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    inputs = leaf(N), leaf(STEPS)
    with mode():
        output = Simulation()(*inputs)
    assert not output.requires_grad
    assert_close(output, plain_simulation(*inputs))


def test_nested_and_compiled():
    outer = differentiable(lambda a, b: product(product(a, b).cos(), b))
    compiled = torch.compile(lambda a, b: outer(a * 2, b) + 1, backend="aot_eager")
    assert_alike(compiled, lambda a, b: plain_product(plain_product(a * 2, b).cos(), b) + 1, leaf(N), leaf(N, seed=1))


def test_threads_share_one_simulation():
    simulation, results = Simulation(), {}

    def work(k):
        inputs = leaf(N, seed=k), leaf(STEPS, seed=k)
        results[k] = [gradients(simulation(*inputs), *inputs) for _ in range(10)], inputs

    threads = [threading.Thread(target=work, args=(k,)) for k in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 3
    for found, inputs in results.values():
        assert_close(found, [gradients(plain_simulation(*inputs), *inputs)] * 10)


def test_an_unused_graph_is_freed_without_the_collector():
    product(leaf(N), leaf(N))
    gc.disable()
    try:
        output = product(leaf(N), leaf(N))
        recording = weakref.ref(output.grad_fn.recording)
        del output
        assert recording() is None
    finally:
        gc.enable()


def test_a_tensor_that_is_passed_by_value_must_not_need_a_gradient():
    @ti.kernel
    def scale(x: Array, factor: float, shift: ti.math.vec2):
        for i in x:
            x[i] = x[i] * factor + shift.sum()

    field = ti.field(float, ())

    @ti.kernel
    def store(value: float):
        field[None] = value

    x = leaf(N)
    run = differentiable(lambda y, factor, shift: (scale(y, factor, shift), y)[1])
    assert_alike(lambda x: run(x * 1, torch.tensor(3.0), torch.ones(2)), lambda x: 3 * x + 2, x)
    store(1.0)
    for name, call in [
        ("factor", lambda: run(x * 1, x[0], [1, 1])),
        ("shift", lambda: run(x * 1, 1, [x[0], 1])),
        ("value", differentiable(lambda: store(product(x[0], x[0])))),
    ]:
        with pytest.raises(pullback.GradientError, match=f"argument {name} of .* passed by value and so gets none"):
            call()
    loss = leaf()
    with pytest.raises(pullback.GradientError, match="passed by value"), ti.ad.Tape(loss):
        store(x[0])


def test_what_has_no_right_gradient_is_refused_and_the_next_call_works():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    x = leaf(N)
    with pytest.raises(RuntimeError, match="would write a, a leaf tensor that requires grad"):
        differentiable(multiply)(x, x, x)
    assert_close(x, leaf(N))
    with pytest.raises(pullback.GradientError, match="straight from a kernel into a"):
        differentiable(lambda: Double.apply(product(x, x)))()
    with pytest.raises(pullback.Unsupported, match="cannot be called on another"):
        with ti.ad.Tape(ti.field(float, (), needs_grad=True)):
            product(x, x)
    with pytest.raises(TypeError, match=r"argument a of kernel multiply holds torch\.complex128"):
        product(x * 1j, x)
    assert_alike(differentiable(lambda x: Double.apply(product(x, x).clone())), lambda x: 2 * plain_product(x, x), x)


@pytest.mark.parametrize("view", [lambda y: y[:, 0], lambda y: y[0]], ids=["column", "row"])
def test_equal_views_are_one_argument(view):
    @ti.kernel
    def bump(a: Array, b: Array):
        for i in a:
            a[i] += 1
            b[i] += 1

    @differentiable
    def twice():
        y = torch.zeros(3, 3)
        bump(view(y), view(y))
        return view(y)

    assert twice().tolist() == [2, 2, 2]
