"""Simulations as JAX functions, against the same arithmetic in JAX itself."""

import concurrent.futures
import gc
import math
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_values, assert_zero, field_of, run_python, uniform

import pullback
import pullback.taichi as ti
from pullback.jax import _past, differentiable

Array = ti.types.ndarray()
N, DT = 5, 0.1


@pytest.fixture(autouse=True)
def _double_precision():
    with jax.enable_x64():
        yield


def assert_agree(actual, expected, tolerance=1e-11):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs) and np.any(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def make_swing(**options):
    position, velocity = ti.Vector.field(2, float, N), ti.Vector.field(2, float, N)

    @ti.kernel
    def advance(t: int, pushes: Array, stiffness: float):
        for i in position:
            velocity[i] += DT * (pushes[t, i] - stiffness * ti.sin(position[i]))
            position[i] += DT * velocity[i]

    @differentiable(**options)
    def swing(start, pushes, stiffness):
        position.from_jax(start)
        for t in range(len(pushes)):
            advance(t, pushes, stiffness * stiffness)
        return position

    return swing


def swing_in_jax(start, pushes, stiffness):
    position, velocity = start, 0
    for push in pushes:
        velocity += DT * (push[:, None] - stiffness**2 * jnp.sin(position))
        position += DT * velocity
    return position


def arguments():
    return jnp.array(uniform((N, 2))), jnp.array(uniform((3, N), 1)), jnp.array(1.5)


def total_of(function):
    return lambda *args: jnp.sum(jnp.cos(function(*args)))


def gradient_of(function):
    return jax.grad(total_of(function), (0, 1, 2))


def tangent_of(function):
    return lambda *args: jax.jvp(function, args, tuple(map(jnp.sin, args)))


def scanned(function):
    def run(start, pushes, stiffness):
        return jax.lax.scan(lambda state, push: (function(state, push[None], stiffness),) * 2, start, pushes)[1]

    return run


def mapped(function):
    return lambda start, pushes, stiffness: jax.vmap(function, (2, None, 0))(
        jnp.stack([start, start**2], 2), pushes, stiffness + jnp.arange(2)
    )


FIRST_ORDER = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "grad": gradient_of,
    "jit of grad": lambda f: jax.jit(gradient_of(f)),
    "grad of jit": lambda f: gradient_of(jax.jit(f)),
    "grad by one": lambda f: jax.value_and_grad(total_of(f), 1),
    "grad of scan": lambda f: gradient_of(scanned(f)),
    "grad of checkpoints": lambda f: gradient_of(scanned(jax.checkpoint(f))),
    "grad of vmap": lambda f: gradient_of(mapped(f)),
    "vmap of grad": lambda f: mapped(gradient_of(f)),
    "grad of cond": lambda f: gradient_of(lambda *args: jax.lax.cond(args[2] > 0, f, lambda *a: a[0], *args)),
    "grad of two calls": lambda f: jax.jit(gradient_of(lambda x, u, k: f(x, u, k) * f(f(x, u, k), -u, 2 * k))),
    "jvp": tangent_of,
    "jvp of while": lambda f: tangent_of(
        lambda x, u, k: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1], u, k)), (0, x))[1]
    ),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 2)),
    "jacrev": lambda f: jax.jacrev(f, (1, 2)),
    "transposed vjp": lambda f: lambda *args: jax.linear_transpose(jax.vjp(f, *args)[1], args[0])(args),
}
HIGHER_ORDER = {
    "hessian": lambda f: jax.jit(jax.hessian(total_of(f), (0, 2))),
    "grad of grad": lambda f: gradient_of(lambda *args: gradient_of(f)(*args)[1]),
    "grad of jvp": lambda f: gradient_of(lambda *args: tangent_of(f)(*args)[1]),
    "jvp of jvp": lambda f: tangent_of(tangent_of(f)),
    "jvp of grad of scan": lambda f: tangent_of(gradient_of(scanned(f))),
}


@pytest.mark.parametrize("transformations", [FIRST_ORDER, HIGHER_ORDER], ids=["first", "higher"])
def test_transformations_agree_with_jax(machine_code, transformations, subtests):
    swing = make_swing()
    for name, transform in transformations.items():
        with subtests.test(name):
            assert_agree(transform(swing)(*arguments()), jax.jit(transform(swing_in_jax))(*arguments()))


def test_kernels_may_run_on_a_gpu(gpu):
    for transform in (lambda f: jax.jit(gradient_of(f)), tangent_of):
        assert_agree(transform(make_swing())(*arguments()), jax.jit(transform(swing_in_jax))(*arguments()))


def test_a_memory_limit_gives_the_same_gradient_or_an_error(interpreter):
    start, _, stiffness = arguments()
    args = start, jnp.array(uniform((200, N))), stiffness
    assert_agree(gradient_of(make_swing(memory_limit=8000))(*args), gradient_of(make_swing())(*args))
    with pytest.raises(pullback.OutOfMemory, match="memory_limit"):
        gradient_of(make_swing(memory_limit=100))(*args)


@ti.kernel
def scale(a: Array, factor: float):
    for i in ti.grouped(a):
        a[i] *= factor


@ti.kernel
def lengths(points: ti.types.ndarray(element_dim=1), out: Array):
    for i in points:
        out[i] = points[i].norm()


@ti.kernel
def sum_of_squares(a: Array) -> float:
    total = 0.0
    for i in ti.grouped(a):
        total += a[i] ** 2
    return total


def test_arguments_and_results_may_be_pytrees_of_any_kind(machine_code):
    class Model:
        @differentiable
        def run(self, state, label, *, steps, nothing):
            assert (label, nothing.shape) == ("text", (0, 2))
            points, out = state["points"], ti.ndarray(float, len(state["points"]))
            for _ in range(steps):
                scale(points, state["gain"][0])
            lengths(points, out)
            points[0, 0] = 7
            twin = np.zeros_like(points)
            twin.copy_from(points)
            numbers = sum_of_squares(out), ti.Vector([out[0], 2]) * state["gain"][1]
            return {"arrays": (out, twin, None), "numbers": numbers, "whole": (steps, state["mask"])}

    def in_jax(state, label, *, steps, nothing):
        points = state["points"] * state["gain"][0] ** steps
        out = jnp.linalg.norm(points, axis=1)
        numbers = out @ out, jnp.array([out[0], 2]) * state["gain"][1]
        return {"arrays": (out, points.at[0, 0].set(7), None), "numbers": numbers, "whole": (steps, state["mask"])}

    def loss(function, points, gain, steps):
        state = {"points": points, "gain": [gain, 0.5], "mask": np.array([0, 3], np.int8)}
        results = function(state, "text", steps=steps, nothing=jnp.zeros((0, 2)))
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(results)), results

    differentiate = jax.jit(jax.value_and_grad(loss, (1, 2), has_aux=True), static_argnums=0)
    for steps in (1, 3):
        args = uniform((4, 3)), 1.1, steps
        assert_agree(differentiate(Model().run, *args), differentiate(in_jax, *args))


@pytest.mark.parametrize("default_fp", [ti.f32, ti.f64])
def test_without_x64_results_have_32_bits(default_fp):
    ti.init(default_fp=default_fp)
    with jax.enable_x64(False):
        swing, (start, pushes, stiffness) = make_swing(), arguments()
        args = start, pushes.astype(jnp.bfloat16).astype(jnp.float32), stiffness
        assert jax.jit(swing)(*args).dtype == jnp.float32
        assert_agree(jax.jit(gradient_of(swing))(*args), gradient_of(swing_in_jax)(*args), 1e-5)
        assert gradient_of(swing)(start, pushes.astype(jnp.bfloat16), stiffness)[1].dtype == jnp.bfloat16
        with pytest.raises(pullback.InvalidArgument, match="jax_enable_x64"):
            differentiable(lambda: 2**40)()


def make_gain():
    gain, x = field_of(2.0, needs_grad=None), ti.field(float, 3)

    @ti.kernel
    def amplify():
        for i in x:
            x[i] *= gain[None]
        gain[None] += 1

    @differentiable
    def amplified(values):
        x.from_numpy(values)
        amplify()
        return x.to_jax()

    return gain, x, amplified


def test_a_call_leaves_fields_and_their_gradients_alone(machine_code):
    gain, x, amplified = make_gain()
    other = field_of([1.0, 2.0])
    other.grad.fill(4)
    for function in (amplified, jax.jit(amplified)) * 2:
        assert_agree(jax.value_and_grad(lambda a, f=function: f(a).sum())(jnp.ones(3)), (6.0, np.full(3, 2.0)))
    assert gain[None] == 2
    for field in (x, x.grad, gain.grad):
        assert_zero(field)
    assert_values(other.grad, [4, 4])


def test_a_derivative_sees_the_fields_that_its_call_saw(machine_code):
    gain, _, amplified = make_gain()
    compiled, pullbacks = jax.jit(amplified), []
    for value in (2, 0, 5):
        gain[None] = value
        pullbacks += [(value, jax.vjp(function, jnp.zeros(3))[1]) for function in (amplified, compiled)]
    gain[None] = 9
    for value, pull in pullbacks:
        np.testing.assert_array_equal(pull(jnp.ones(3))[0], value)
    assert gain[None] == 9


def test_a_write_waits_for_calls_that_were_dispatched(machine_code):
    gain, _, amplified = make_gain()
    compiled, slow = jax.jit(amplified), jax.jit(lambda a: jnp.sign(a @ a @ a)[0, :3])
    results, large = [], jnp.ones((400, 400))
    for value in range(1, 6):
        gain[None] = value
        results.append(compiled(slow(large)))
    assert [result[0] for result in results] == [1, 2, 3, 4, 5]


def test_threads_take_turns(machine_code):
    swing = jax.jit(jax.grad(total_of(make_swing())))
    start, pushes, _ = arguments()

    def work(stiffness):
        with jax.enable_x64():
            return swing(start, pushes, stiffness)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, np.linspace(1, 2, 12)))
    expected = jax.vmap(jax.grad(total_of(swing_in_jax)), (None, None, 0))(start, pushes, np.linspace(1, 2, 12))
    assert_agree(np.array(found), expected)


def test_a_function_that_does_something_else_the_second_time_is_refused(machine_code, monkeypatch):
    settings, generator = types.SimpleNamespace(factor=2.0), np.random.default_rng(0)
    gain, _, amplified = make_gain()
    monkeypatch.setattr(_past, "_MAX_BYTES", 0)
    functions = [
        differentiable(lambda a: scale(a, settings.factor) or a),
        differentiable(lambda a: scale(a, generator.random()) or a),
        amplified,
    ]
    pullbacks = [jax.vjp(function, jnp.ones(3))[1] for function in functions]
    settings.factor = gain[None] = 2.001
    for pull in pullbacks:
        with pytest.raises(pullback.GradientError, match="Pass that as an argument"):
            pull(jnp.ones(3))


def test_random_numbers_go_with_the_key(machine_code):
    @ti.kernel
    def jitter(a: Array):
        for i in a:
            a[i] *= ti.random()

    noisy = differentiable(lambda a, key=None: jitter(a) or a)
    ones, outside = jnp.ones(4), np.ones(4)
    draws = [noisy(ones, key) for key in (None, jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(2))]
    assert len({float(draw[0]) for draw in draws}) == 4
    jitter(outside)
    assert_agree(noisy(ones), draws[0], 0)
    gradient = jax.grad(lambda a, key: jax.checkpoint(noisy)(a, key).sum())
    assert_agree(jax.vmap(gradient, (None, 0))(ones, jax.vmap(jax.random.key)(jnp.arange(2))), np.array(draws[1:3]), 0)


def test_shapes_are_found_without_running_kernels_if_that_can_be_done(machine_code):
    @ti.kernel
    def require_small(a: Array):
        a[int(a[0] * 100)] *= 2

    @ti.kernel
    def time_step(a: Array) -> float:
        return a[0]

    def waits(a):
        t = 0
        while t < 1:
            t += time_step(a)
        return a

    def both(a):
        require_small(waits(a))
        return a

    small = jnp.full(30, 0.25)
    assert jax.jit(differentiable(lambda a: require_small(a) or a))(small)[25] == 0.5
    assert_agree(jax.jit(differentiable(waits))(small), small)
    with pytest.raises(pullback.OutOfRange, match="result_shapes"):
        jax.jit(differentiable(both))(small)
    for declared in (jax.ShapeDtypeStruct((30,), jnp.float64), lambda a: a):
        assert jax.jit(differentiable(both, result_shapes=declared))(small)[25] == 0.5


def test_an_error_in_a_compiled_call_names_its_cause_and_spoils_nothing(machine_code):
    x = field_of([1.0, 2.0])

    @ti.kernel
    def pick(a: Array, index: int) -> float:
        x[0] = 5
        return a[index] * x[1]

    gradient = jax.jit(jax.grad(differentiable(lambda a, index: pick(a, index))))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"return a\[index\]"):
        gradient(jnp.ones(2), 2).block_until_ready()
    assert_values(x, [1, 2])
    assert_agree(gradient(jnp.ones(2), 1), np.array([0.0, 2.0]))


def lost_in_numpy(a):
    return a.to_numpy()


def lost_in_math(a):
    return math.sqrt(a[0])


def lost_in_an_output(a):
    out = np.zeros(1)
    lengths_of_one = ti.Vector.ndarray(2, float, 1)
    lengths_of_one[0] = [a[0], a[1]]
    lengths(lengths_of_one, out)
    return out


def lost_on_the_way(a):
    scale(a, math.sqrt(a[0]))
    return a


@pytest.mark.parametrize("function", [lost_in_numpy, lost_in_math, lost_in_an_output, lost_on_the_way])
@pytest.mark.parametrize("transform", [jax.grad, lambda f: lambda a: jax.jvp(f, (a,), (a,))], ids=["grad", "jvp"])
def test_a_lost_derivative_is_an_error(interpreter, function, transform):
    with pytest.raises(pullback.GradientError, match="lost its derivative"):
        transform(lambda a: differentiable(function)(a).sum())(jnp.ones(2))


def test_results_that_are_not_differentiated_may_be_stripped(interpreter):
    def run(a):
        return sum_of_squares(a), a.to_numpy(), ti.ad.constant(a)

    def loss(a):
        total, picture, constant = differentiable(run)(a)
        return total + constant.sum(), picture

    assert_agree(jax.grad(loss, has_aux=True)(jnp.ones(2)), (np.full(2, 2.0), np.ones(2)))


def test_custom_gradients_and_inner_functions_work_as_usual(interpreter):
    @ti.ad.grad_replaced
    def double(a):
        scale(a, 2)

    @ti.ad.grad_for(double)
    def triple(a):
        scale(a.grad, 3)

    inner = differentiable(lambda a: double(a) or a)
    assert_agree(jax.value_and_grad(differentiable(lambda a: inner(a)[0]))(jnp.ones(1)), (2.0, np.array([3.0])))


@pytest.mark.parametrize(
    ("function", "argument", "kind", "text"),
    [
        (lambda a: a * 2, np.ones(2), TypeError, "only kernels compute"),
        (np.sin, np.ones(2), TypeError, "only kernels compute"),
        (lambda a: "text", np.ones(2), TypeError, "result 0 of <lambda> is of type str"),
        (lambda a: a, np.ones(2, complex), TypeError, "must hold real numbers"),
        (lambda a: ti.field(float, 3).from_jax(a), np.ones(2), pullback.InvalidArgument, r"needs \(3,\)"),
        (lambda n: ti.ndarray(float, n), np.int32(2), jax.errors.JaxRuntimeError, "cannot depend on what is in"),
    ],
)
def test_misuse_is_refused(interpreter, function, argument, kind, text):
    with pytest.raises(kind, match=text):
        jax.jit(differentiable(function))(argument).block_until_ready()


def test_a_call_inside_a_tape_is_refused(interpreter):
    with pytest.raises(pullback.Unsupported, match="inside a tape"), ti.ad.Tape(field_of(0.0)):
        differentiable(lambda a: a)(jnp.ones(2))


def test_outside_a_function_the_copies_are_plain(interpreter):
    x = ti.Vector.field(2, float, 3)
    x.from_jax(jnp.arange(6.0).reshape(3, 2))
    assert isinstance(x.to_jax(), jax.Array) and x.to_jax()[2, 1] == 5


def test_calls_keep_nothing_alive(interpreter):
    arrays = []
    remember = differentiable(lambda a: arrays.append(weakref.ref(a._storage)) or scale(a, 2) or a)
    _, pull = jax.vjp(jax.jit(remember), jnp.ones(2))
    pull(jnp.ones(2))[0].block_until_ready()
    gc.collect()
    assert arrays and not any(array() for array in arrays)


def test_kernels_need_no_jax(tmp_path):
    code = "import sys; sys.modules['jax'] = None; import pullback.taichi; print('imported'); import pullback.jax"
    done = run_python("-c", code, folder=tmp_path)
    assert "imported" in done.stdout and "pullback.jax needs JAX" in done.stderr
