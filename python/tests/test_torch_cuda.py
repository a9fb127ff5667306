"""CUDA tensors in kernels. Each test runs on stand-ins, and with `-m hardware` on real ones."""

import contextlib
import re
import threading
import types

import cuda_memory
import cuda_tensors
import numpy as np
import pytest
import torch
from support import assert_values, field_of, uniform, use_engine

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

Array = ti.types.ndarray()


@contextlib.contextmanager
def real_side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


@contextlib.contextmanager
def simulated_side_stream():
    outer = cuda_memory.current.stream
    with cuda_memory.on_stream() as side:
        cuda_memory.order(outer, then=side)
        yield
    cuda_memory.order(side, then=outer)


def put_late(tensor):
    """Its values arrive some milliseconds from now, so a kernel that does not wait for them sees others."""
    values = tensor.cuda()
    late = torch.zeros_like(values)
    torch.cuda._sleep(10_000_000)
    return late.copy_(values)


@pytest.fixture(
    params=[
        pytest.param((kind, stream), marks=getattr(pytest.mark, kind), id=f"{kind}-{stream}")
        for kind in ("simulated", "hardware")
        for stream in ("default", "side")
    ]
)
def gpu(request, monkeypatch):
    kind, stream = request.param
    if kind == "simulated":
        use_engine(monkeypatch, "cuda")
        cuda_tensors.install(monkeypatch)
    put, side = (cuda_tensors.put, simulated_side_stream) if kind == "simulated" else (put_late, real_side_stream)
    ti.init(arch=ti.cuda, default_fp=ti.f64, enable_fallback=False)
    with side() if stream == "side" else contextlib.nullcontext():
        yield types.SimpleNamespace(
            tensor=lambda values, dtype=None, grad=False: put(torch.tensor(values, dtype=dtype)).requires_grad_(grad),
            put=put,
            side_stream=side,
            device="cuda",
        )
    ti.reset()


def check(gpu, tensor, expected, tolerance=1e-11):
    assert tensor.device.type == gpu.device
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(tensor.detach().cpu().double().numpy(), expected, rtol=tolerance, atol=0)


@ti.kernel
def square(x: Array, y: Array):
    for i in x:
        y[i] = x[i] ** 2


@ti.kernel
def add_up(x: Array, total: Array):
    for i in x:
        total[None] += x[i]


@ti.kernel
def increment(x: Array):
    for i in ti.grouped(x):
        x[i] += 1


A, B = uniform(5), uniform(5, seed=1)


def test_a_tensor_is_used_in_place_between_operators(gpu):
    x, y = gpu.tensor(A), gpu.tensor(B)
    version = y._version
    square(x, y)
    assert y._version > version
    y.mul_(3)
    square(y, x)
    check(gpu, x, 9 * A**4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64, torch.float32])
def test_a_slice_of_any_type_is_written_and_its_neighbours_are_not(gpu, dtype):
    x = gpu.tensor([1, 2, 3, 4, 5], dtype)
    increment(x[1:4])
    increment(x[:0])
    assert x.tolist() == [1, 3, 4, 5, 5]


def test_tensors_mix_with_host_arrays(gpu):
    x, host, y = gpu.tensor(A), np.zeros(5), gpu.tensor(B)
    square(x, host)
    square(torch.from_numpy(host), y)
    check(gpu, y, A**4)


def test_one_tensor_may_be_two_arguments_but_may_not_overlap_another(gpu):
    x = gpu.tensor(A)
    square(x, x)
    square(x[:2], x[2:4])
    check(gpu, x[:4], np.concatenate([A[:2] ** 2, A[:2] ** 4]))
    with pytest.raises(ValueError, match="argument x of kernel square and argument y of kernel square overlap"):
        square(x[:3], x[2:])
    with pytest.raises(ValueError, match=re.escape("argument x of kernel increment has shape (3,) and strides (2,)")):
        increment(x[::2])
    with pytest.raises(TypeError, match=re.escape("argument x of kernel increment holds torch.bfloat16")):
        increment(x.to(torch.bfloat16))


def test_a_tape_fills_in_gradients(gpu):
    x, y, loss = gpu.tensor(A, grad=True), gpu.tensor(B, grad=True), gpu.tensor(7.0, torch.float64, grad=True)
    with ti.ad.Tape(loss):
        square(x, y)
        square(y, y)
        add_up(y, loss)
    check(gpu, loss, (A**4).sum())
    check(gpu, x.grad, 4 * A**3)
    check(gpu, y, A**4)


def test_a_tape_keeps_what_pytorch_overwrites(gpu):
    @ti.kernel
    def weigh(x: Array, weights: Array, total: Array):
        for i in x:
            total[None] += x[i] * weights[i]

    x, weights, loss = gpu.tensor(A, grad=True), gpu.tensor(B), gpu.tensor(0.0, torch.float64, grad=True)
    with ti.ad.Tape(loss):
        weigh(x, weights, loss)
        weights.mul_(2)
        weigh(x, weights, loss)
        weights.add_(1)
    check(gpu, x.grad, 3 * B)
    check(gpu, weights, 2 * B + 1)


def test_a_tape_follows_pytorch_between_launches(gpu):
    x, y, loss = gpu.tensor(A, grad=True), gpu.tensor(B, grad=True), gpu.tensor(0.0, torch.float64, grad=True)
    with ti.ad.Tape(loss):
        square(x * 2, y)
        add_up(y * x, loss)
    check(gpu, x.grad, 12 * A**2)


def test_an_inner_no_grad_gives_constants(gpu):
    @differentiable
    def layer(x):
        with torch.no_grad():
            target = squared(x)
        return squared(x) * target

    x = gpu.tensor(A, grad=True)
    layer(x).sum().backward()
    check(gpu, x.grad, 2 * A**3)


def test_a_reverse_by_hand(gpu):
    x, y = gpu.tensor(A, grad=True), gpu.tensor(A, grad=True)
    square(x, y)
    y.grad = gpu.tensor(B)
    square.grad(x, y)
    check(gpu, x.grad, 2 * A * B)


def test_gradcheck_and_forward_mode(gpu):
    x, loss = field_of(A), field_of(0.0)
    weights, work = gpu.tensor(B), gpu.tensor(A, grad=True)

    @ti.kernel
    def spread(weights: Array, work: Array):
        for i in x:
            work[i] += x[i] ** 2 * weights[i]

    @ti.kernel
    def gather(work: Array):
        for i in work:
            loss[None] += work[i] * x[i]

    assert ti.ad.gradcheck(lambda: (spread(weights, work), gather(work)), loss, x)
    check(gpu, work, A)
    with ti.ad.FwdMode(loss, x, seed=np.ones(5)):
        gather(weights)
    assert_values(loss.dual, B.sum())


def custom_square():
    @ti.ad.grad_replaced
    def forward(x, y):
        square(x, y)

    @ti.ad.grad_for(forward)
    @ti.kernel
    def _(x: Array, y: Array):
        for i in x:
            x.grad[i] += 10 * x[i] * y.grad[i]

    return forward


def test_a_custom_gradient_on_a_tape_and_in_a_function(gpu):
    forward = custom_square()
    x, y, loss = gpu.tensor(A, grad=True), gpu.tensor(B, grad=True), gpu.tensor(0.0, torch.float64, grad=True)
    with ti.ad.Tape(loss):
        forward(x, y)
        add_up(y, loss)
    check(gpu, x.grad, 10 * A)

    @differentiable
    def layer(x):
        forward(x, y := torch.empty_like(x))
        return y

    check(gpu, torch.autograd.grad(layer(x), x, gpu.tensor(B))[0], 10 * A * B)


@pytest.mark.parametrize("order", ["ijk", "kij", "jik"])
def test_copies_follow_a_fields_layout(gpu, order):
    values = uniform((2, 3, 4, 2, 3))
    first = ti.Matrix.field(2, 3, ti.f64, (2, 3, 4), order=order, offset=(-1, 0, 2))
    second = ti.Matrix.field(2, 3, ti.f64, (2, 3, 4))
    first.from_torch(gpu.tensor(values))
    assert_values(first, values)
    check(gpu, first.to_torch(gpu.device), values)
    second.copy_from(first)
    assert_values(second, values)
    assert second.to_torch().is_cpu

    entry = first.get_scalar_field(1, 2)
    entry.from_torch(gpu.tensor(values.T)[0, 0].permute(2, 1, 0))
    check(gpu, entry.to_torch(gpu.device), values[..., 0, 0])
    values[..., 1, 2] = values[..., 0, 0]
    assert_values(first, values)


def test_copies_convert_types(gpu):
    whole, real, single = ti.field(ti.i32, 3), ti.ndarray(ti.f64, 3), ti.field(ti.f32, ())
    whole.from_torch(gpu.tensor([1.5, -2.5, 3.0], torch.bfloat16))
    real.copy_from(whole)
    single.from_torch(gpu.tensor(3))
    assert real.to_torch(gpu.device).tolist() == [1, -2, 3]
    assert whole.to_torch(gpu.device).dtype is torch.int32
    assert single.to_torch(gpu.device).tolist() == 3
    real.from_torch(gpu.tensor([0.5, 7.9, -1.9]))
    whole.copy_from(real)
    assert whole.to_numpy().tolist() == [0, 7, -1]


def test_a_copy_on_a_tape_is_an_input_and_one_to_a_gradient_is_a_seed(gpu):
    x, y, loss = field_of(B), field_of(B), field_of(0.0)

    @ti.kernel
    def cube():
        for i in x:
            y[i] = x[i] ** 3
            loss[None] += x[i] ** 2

    with ti.ad.Tape(loss, retain_grad=False, grad_check=y):
        x.from_torch(gpu.tensor(A))
        cube()
        y.grad.from_torch(gpu.tensor(B))
    check(gpu, x.grad.to_torch(gpu.device), 2 * A + 3 * A**2 * B)


def make_simulation():
    state = ti.field(ti.f64, 5)

    @ti.kernel
    def step(t: int, forces: Array):
        for i in state:
            state[i] = ti.sin(state[i]) * forces[t, i]

    @differentiable
    def simulate(start, forces):
        state.from_torch(start)
        for t in range(len(forces)):
            step(t, forces)
            if t == 1:
                state.from_torch(torch.tanh(state.to_torch()) + start)
        return state.to_torch()

    return simulate


def test_a_function_agrees_with_plain_pytorch(gpu):
    values = A, uniform((4, 5))
    start, forces = plain = [torch.tensor(each, requires_grad=True) for each in values]
    state = start
    for t, force in enumerate(forces):
        state = torch.sin(state) * force
        state = torch.tanh(state) + start if t == 1 else state
    state.backward(torch.tensor(B))

    simulate, inputs = make_simulation(), [gpu.tensor(each, grad=True) for each in values]
    result = simulate(*inputs)
    with torch.no_grad():
        check(gpu, simulate(*inputs), state.detach().numpy())
    for _ in range(2):
        gradients = torch.autograd.grad(result, inputs, gpu.tensor(B), retain_graph=True)
        for ours, theirs in zip(gradients, plain, strict=True):
            check(gpu, ours, theirs.grad.numpy())


def test_pytorchs_gradcheck(gpu):
    simulate = make_simulation()
    # It varies tensors on the CPU, since it reaches into their memory.
    inputs = [torch.tensor(each, requires_grad=True) for each in (A, uniform((3, 5)))]
    assert torch.autograd.gradcheck(lambda *inputs: simulate(*map(gpu.put, inputs)).cpu(), inputs)


@differentiable
def squared(x):
    square(x, y := torch.empty_like(x))
    return y


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_narrow_and_strided_tensors(gpu, dtype):
    x = gpu.tensor([1.5, 9, 2, 9, -3], dtype, grad=True)
    y = squared(x[::2])
    y.sum().backward()
    assert y.dtype is x.grad.dtype is dtype
    check(gpu, y, [2.25, 4, 9])
    check(gpu, x.grad, [3, 0, 4, 0, -6])


def test_pytorch_never_sees_a_launch_that_must_run_again(gpu):
    @ti.kernel
    def wander(x: Array, trips: Array, y: Array):
        for i in x:
            value = x[i]
            for _ in range(trips[i]):
                value = ti.sin(value)
            y[i] += value

    @differentiable
    def layer(x, trips):
        wander(x, trips, y := torch.ones_like(x))
        return y

    trips = [1, 3000, 0, 7, 500]
    values, slopes = A.copy(), np.ones(5)
    for i, count in enumerate(trips):
        for _ in range(count):
            values[i], slopes[i] = np.sin(values[i]), slopes[i] * np.cos(values[i])
    x = gpu.tensor(A, grad=True)
    y = layer(x, gpu.tensor(trips, torch.int32))
    check(gpu, y, 1 + values, 1e-9)
    y.sum().backward()
    check(gpu, x.grad, slopes, 1e-9)


def test_results_stay_on_the_cpu_for_inputs_there(gpu):
    result = make_simulation()(torch.tensor(A), torch.tensor(B)[None])
    assert result.is_cpu
    np.testing.assert_allclose(result, np.sin(A) * B)


def test_a_function_mixes_devices(gpu):
    start, forces = torch.tensor(A, requires_grad=True), gpu.tensor(B[None], grad=True)
    make_simulation()(start, forces).sum().backward()
    np.testing.assert_allclose(start.grad, np.cos(A) * B)
    check(gpu, forces.grad[0], np.sin(A))


def test_a_repeated_launch_follows_a_change_of_stream(gpu):
    @differentiable
    def count(x):
        y = x.clone()
        increment(y)
        increment(y)
        with gpu.side_stream():
            increment(y)
            return y * y

    x = gpu.tensor(A, grad=True)
    result = count(x)
    check(gpu, result, (A + 3) ** 2)


def test_a_backward_pass_inside_a_function(gpu):
    @differentiable
    def slope(x):
        return torch.autograd.grad(squared(x).sum(), x)[0]

    check(gpu, slope(gpu.tensor(A, grad=True)), 2 * A)


def test_a_backward_pass_on_another_thread_and_stream(gpu):
    x = gpu.tensor(A, grad=True)
    y = squared(x).cpu()

    def backward():
        with gpu.side_stream():
            y.backward(torch.tensor(B))
            seen.append(x.grad.tolist())

    seen = []
    thread = threading.Thread(target=backward)
    thread.start()
    thread.join()
    np.testing.assert_allclose(seen, [2 * A * B])


def test_on_the_cpu_only_a_function_and_from_torch_take_a_cuda_tensor(gpu, monkeypatch):
    monkeypatch.delenv("TI_ARCH", raising=False)
    ti.init(arch=ti.cpu, default_fp=ti.f64)
    x, field = gpu.tensor(A), field_of(B)
    cure = "x of kernel increment is on cuda:0 but kernels run on the CPU; use ti.init(arch=ti.cuda), or pass .cpu()"
    with pytest.raises(pullback.InvalidArgument, match=re.escape(cure)):
        increment(x)
    check(gpu, squared(x), A**2)
    field.from_torch(x)
    assert_values(field, A)


def test_a_second_derivative_and_a_memory_limit(gpu):
    state = ti.field(float, 5)

    @ti.kernel
    def step(gain: Array):
        for i in state:
            state[i] = ti.sin(state[i]) * gain[i]

    def ours(x):
        state.from_torch(x)
        for _ in range(3):
            step(x)
        return state.to_torch()

    def theirs(x):
        return ((x.sin() * x).sin() * x).sin() * x

    def curvature(f, x):
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return torch.autograd.grad((slope * slope).sum(), x)[0]

    expected = curvature(theirs, torch.tensor(uniform(5), requires_grad=True)).numpy()
    for limit in (None, 2**16):
        check(gpu, curvature(differentiable(ours, memory_limit=limit), gpu.tensor(uniform(5), grad=True)), expected)
