"""What `.grad` means, against adjoints derived by hand."""

import numpy as np
import pytest
from support import assert_values, assert_zero, field_of, integers_of, uniform

import pullback
import pullback.taichi as ti

N = 19
X, Y = uniform(N, 1), uniform(N, 2)
T = ti.template()

pytestmark = pytest.mark.usefixtures("engine")


@ti.kernel
def square_into(source: T, target: T):
    for i in source:
        target[i] = source[i] * source[i]


@ti.kernel
def add_cubes(source: T, loss: T):
    for i in source:
        loss[None] += source[i] ** 3


def test_computed_state_has_a_gradient_only_when_retained(retain_grad):
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        square_into(x, y)
        add_cubes(y, loss)
    assert_values(x.grad, 6 * X**5)
    assert_values(y.grad, 3 * X**4) if retain_grad else assert_zero(y.grad)


def test_reused_scratch_shows_the_gradient_of_the_value_first_read(retain_grad):
    x, z, scratch, loss = field_of(X), field_of(Y), field_of(np.ones(N)), field_of(0.0)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        for source in (x, z):
            square_into(source, scratch)
            add_cubes(scratch, loss)
    assert_values(x.grad, 6 * X**5)
    assert_values(z.grad, 6 * Y**5)
    assert_values(scratch.grad, 3 * X**4) if retain_grad else assert_zero(scratch.grad)


def test_an_input_updated_in_place_has_the_gradient_of_its_entry_value(retain_grad):
    x, loss = field_of(X), field_of(7.0)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        square_into(x, x)
        square_into(x, x)
        add_cubes(x, loss)
    assert_values(x.grad, 12 * X**11)
    assert_values(x, X**4)
    assert_values(loss, np.sum(X**12))


def test_adding_and_unused_loads_are_not_reads(retain_grad):
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)

    @ti.kernel
    def touch():
        for i in x:
            _unused = y[i] * 2
            y[i] += x[i]

    with ti.ad.Tape(loss, retain_grad=retain_grad):
        touch()
        square_into(x, y)
        add_cubes(y, loss)
    assert_values(x.grad, 6 * X**5)
    assert_values(y.grad, 3 * X**4) if retain_grad else assert_zero(y.grad)


@pytest.mark.parametrize("source", ["init", "environment"])
def test_retain_grad_has_a_default(source, monkeypatch):
    if source == "environment":
        monkeypatch.setenv("PULLBACK_RETAIN_GRAD", "0")
    ti.init(default_fp=ti.f64, **({"retain_grad": False} if source == "init" else {}))
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)
    with ti.ad.Tape(loss):
        square_into(x, y)
        add_cubes(y, loss)
    assert_values(x.grad, 6 * X**5)
    assert_zero(y.grad)


def test_an_exception_skips_the_backward_pass_and_the_next_tape_works():
    x, loss = field_of(X), field_of(0.0)
    with pytest.raises(KeyError), ti.ad.Tape(loss):
        square_into(x, x)
        add_cubes(x, loss)
        raise KeyError
    assert_values(x, X**2)
    assert_zero(x.grad)
    with ti.ad.Tape(loss):
        add_cubes(x, loss)
    assert_values(x.grad, 3 * X**4)


def test_fields_hold_their_forward_values_after_a_backward_pass_that_fails():
    ti.init(default_fp=ti.f64, debug=True)
    x, loss = field_of(X), field_of(0.0)

    @ti.kernel
    def singular():
        for i in x:
            x[i] += ti.sqrt(x[i] - X[3] ** 2) if i == 3 else 0.0

    with pytest.raises(pullback.GradientError, match="sqrt"), ti.ad.Tape(loss):
        square_into(x, x)
        singular()
        square_into(x, x)
        add_cubes(x, loss)
    assert_values(x, X**4)


def test_code_that_changes_no_value_changes_no_gradient(retain_grad):
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)

    @ti.func
    def same(value):
        return value

    @ti.kernel
    def padded():
        for i in x:
            y[i] += 0
            y[i] += 0 * ti.Vector([x[i] - x[i], 0.0]).norm()
            y[i] = same(y[i]) * same(x[i])
            y[i] = y[i]

    with ti.ad.Tape(loss, retain_grad=retain_grad):
        padded()
        add_cubes(y, loss)
    assert_values(x.grad, 3 * X**2 * Y**3)
    assert_values(y.grad, 3 * Y**2 * X**3)


def test_singular_points_that_are_not_reached_contribute_zero():
    values = np.where(np.arange(N) % 3 == 0, 0.0, X)
    x, loss = field_of(values), field_of(0.0)

    @ti.kernel
    def singular():
        for i in x:
            if x[i] > 0:
                loss[None] += ti.log(x[i])
            loss[None] += ti.select(x[i] > 0, 1 / x[i], 0.0) + 0 * ti.sqrt(x[i]) + 2 * x[i]
            loss[None] += ti.Vector([3 * x[i], 4 * x[i]]).norm()

    with ti.ad.Tape(loss):
        singular()
    assert_values(x.grad, np.where(values > 0, 1 / X - 1 / X**2 + 7, 2))


def test_kinks_and_casts():
    x, loss = field_of([0.0, 1.0, 1.0, 2.0, 2.0, 2.7, 7.5, 2.0]), field_of(0.0)

    @ti.kernel
    def kinks():
        loss[None] = abs(x[0]) + min(x[1], x[2]) + 2 * max(x[3], x[4]) + int(x[5]) + ti.floor(x[5]) + x[6] % x[7]

    with ti.ad.Tape(loss):
        kinks()
    assert_values(x.grad, [0, 0, 1, 0, 2, 0, 1, -3])


@pytest.mark.parametrize("sign", [1, -1], ids=["max", "min"])
def test_atomic_extremes_credit_one_contributor(sign, retain_grad):
    # In slot 0 iterations 6 and 14 tie. In slot 1 iteration 7 ties with the value that is already there.
    values = X.copy()
    values[[6, 14, 7]] = 2.0
    x, best, loss = field_of(sign * values), field_of([0.0, sign * 2.0]), field_of(0.0)

    @ti.kernel
    def reduce():
        for i in x:
            if ti.static(sign > 0):
                ti.atomic_max(best[i % 2], x[i])
            else:
                ti.atomic_min(best[i % 2], x[i])

    with ti.ad.Tape(loss, retain_grad=retain_grad):
        reduce()
        add_cubes(best, loss)
    assert_values(x.grad, 12.0 * (np.arange(N) == 6))
    assert_values(best.grad, [0, 12])


def test_earlier_gradients_are_added_to_and_not_carried_back_again(retain_grad):
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)
    for count in (1, 2, 3):
        with ti.ad.Tape(loss, clear_gradients=False, retain_grad=retain_grad):
            square_into(x, y)
            add_cubes(y, loss)
        assert_values(x.grad, count * 6 * X**5)
        assert_values(y.grad, count * 3 * X**4) if retain_grad else assert_zero(y.grad)
    ti.ad.clear_all_gradients()
    assert_zero(x.grad)


def test_the_float_result_of_a_shared_atomic_is_that_of_running_in_order():
    x, total, loss = field_of(X), field_of(0.0), field_of(0.0)

    @ti.kernel
    def prefix():
        for i in x:
            loss[None] += ti.atomic_add(total[None], x[i]) * x[i]

    with ti.ad.Tape(loss):
        prefix()
    assert_values(x.grad, X.sum() - X)


def test_the_result_of_an_unshared_atomic_is_differentiated():
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)

    @ti.kernel
    def exchange():
        for i in x:
            loss[None] += ti.atomic_add(y[i], x[i]) * y[i]

    with ti.ad.Tape(loss):
        exchange()
    assert_values(x.grad, Y)
    assert_values(y.grad, 2 * Y + X)


def test_a_field_that_needs_no_gradient_cuts_the_chain():
    x, plain, loss = field_of(X), field_of(Y, needs_grad=False), field_of(0.0)

    @ti.kernel
    def detour():
        for i in x:
            plain[i] = x[i] * x[i]
        for i in x:
            loss[None] += plain[i] * x[i]

    with ti.ad.Tape(loss):
        detour()
    assert_values(x.grad, X**2)


def test_a_write_from_python_before_any_launch_is_an_input(retain_grad):
    x, loss = field_of(X), field_of(0.0)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        x[2] = 3.0
        add_cubes(x, loss)
    assert_values(x.grad, np.where(np.arange(N) == 2, 27, 3 * X**2))


@pytest.mark.parametrize("how", ["element", "fill", "from_numpy"])
def test_a_later_write_from_python_is_a_constant(how, retain_grad):
    x, loss = field_of(X), field_of(0.0)
    overwritten = np.arange(N) == 2 if how == "element" else np.full(N, True)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        add_cubes(x, loss)
        if how == "element":
            x[2] = 3.0
        elif how == "fill":
            x.fill(3.0)
        else:
            x.from_numpy(np.full(N, 3.0))
        add_cubes(x, loss)
    assert_values(x.grad, np.where(overwritten, 3, 6) * X**2)
    assert_values(x, np.where(overwritten, 3, X))


def test_python_writes_one_component_of_a_vector():
    v, loss = ti.Vector.field(2, float, (), needs_grad=True), field_of(0.0)
    v[None] = [2, 3]

    @ti.kernel
    def multiply():
        loss[None] += v[None].x * v[None].y

    with ti.ad.Tape(loss):
        multiply()
        v[None][0] = 10
        multiply()
    assert_values(v.grad, [3, 12])
    assert_values(v, [10, 3])


def test_adding_to_the_loss_from_python_passes_the_gradient():
    x, loss = field_of(X), field_of(0.0)
    with ti.ad.Tape(loss):
        for _ in range(2):
            add_cubes(x, loss)
            loss[None] += 1
    assert_values(x.grad, 6 * X**2)
    assert_values(loss, 2 * np.sum(X**3) + 2)


@pytest.mark.parametrize("where", ["kernel", "python"])
def test_a_gradient_written_inside_the_tape_is_a_seed(where, retain_grad):
    x, y, loss = field_of(X), field_of(Y), field_of(0.0)

    @ti.kernel
    def seed():
        for i in y:
            y.grad[i] = i + y[i]

    with ti.ad.Tape(loss, retain_grad=retain_grad):
        square_into(x, y)
        seed() if where == "kernel" else y.grad.from_numpy(np.arange(N) + X**2)
    assert_values(x.grad, 2 * X * (np.arange(N) + X**2))


def test_an_accumulator_is_restored_exactly():
    # Subtracting the large term again would give 0 rather than 0.001, and the other branch.
    x, total, loss = field_of(X), field_of(np.full(N, 1e-3)), field_of(0.0)

    @ti.kernel
    def use_then_swamp():
        for i in x:
            loss[None] += x[i] * total[i] if total[i] > 0 else -x[i]
        for i in x:
            total[i] += 1e20 * x[i]

    with ti.ad.Tape(loss):
        use_then_swamp()
    assert_values(x.grad, np.full(N, 1e-3))
    assert_values(total.grad, X)
    assert_values(total, 1e20 * X)


def test_state_without_gradients_is_restored_and_effects_are_not_repeated():
    x, factor, cursor, loss = field_of(X), field_of(2.0, needs_grad=False), integers_of(0), field_of(0.0)

    @ti.kernel
    def take():
        loss[None] += factor[None] * x[cursor[None]] ** 2
        cursor[None] += 2
        factor[None] *= 3

    with ti.ad.Tape(loss):
        for _ in range(3):
            take()
    assert_values(x.grad, 2 * X * np.pad([2, 0, 6, 0, 18], (0, N - 5)))
    assert (cursor[None], factor[None]) == (6, 54)


def test_the_backward_pass_sees_the_same_random_numbers():
    x, drawn, loss = field_of(X), field_of(np.zeros(N), needs_grad=False), field_of(0.0)

    @ti.kernel
    def jitter():
        for i in x:
            while True:
                number = ti.randn()
                drawn[i] += number
                loss[None] += number * x[i]
                if ti.random() < 0.4:
                    break

    with ti.ad.Tape(loss):
        jitter()
        jitter()
    assert len(set(drawn.to_numpy())) == N
    assert_values(x.grad, drawn.to_numpy())


def test_a_million_trips_of_an_inner_loop():
    trips, rate = np.array([1_000_000, 3, 0]), 1 + 1e-6 * X[:3]
    x, count, loss = field_of(rate), integers_of(trips), field_of(0.0)

    @ti.kernel
    def compound():
        for i in x:
            value = 1.0
            for _ in range(count[i]):
                value *= x[i]
            loss[None] += value

    with ti.ad.Tape(loss):
        compound()
    np.testing.assert_allclose(x.grad.to_numpy(), trips * rate ** (trips - 1), rtol=1e-9)
