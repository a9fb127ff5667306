"""`kernel.grad()`, called by hand."""

import numpy as np
import pytest
from support import assert_values, assert_zero, complex_step, field_of, integers_of, refused, uniform

import pullback
import pullback.taichi as ti

N = 19


def test_it_reads_memory_as_it_is_and_repeats_no_write(engine, capsys):
    values, seed = uniform(N), uniform(N, 1)
    x, y, calls = field_of(values), field_of(np.zeros(N)), integers_of(0)

    @ti.kernel
    def cube(scale: float):
        for i in x:
            y[i] += scale * x[i] ** 3
            calls[None] += 1
        print("ran")

    y.grad.from_numpy(seed)
    cube.grad(2)
    assert_values(x.grad, 6 * values**2 * seed)
    assert_zero(y)
    assert (calls[None], capsys.readouterr().out) == (0, "")
    # An addition leaves its seed in place, so a second call adds as much again.
    cube.grad(scale=1)
    assert_values(x.grad, 9 * values**2 * seed)


def test_a_store_hands_its_gradient_on_and_zeroes_it(engine):
    values = uniform(N)
    x, y, loss = field_of(values), field_of(np.zeros(N)), field_of(0.0)

    @ti.kernel
    def run():
        for i in x:
            y[i] = ti.sin(x[i])
        for i in x:
            loss[None] += y[i] ** 2

    run()
    loss.grad[None] = 1
    run.grad()
    assert_values(x.grad, np.sin(2 * values))
    assert_zero(y.grad)
    ti.ad.clear_all_gradients()
    assert_zero(x.grad)


def test_a_jacobian_row_by_row(engine):
    values = uniform(5)
    x, y = field_of(values), field_of(np.zeros(5))

    @ti.kernel
    def mix():
        for i, j in ti.ndrange(5, 5):
            y[i] += ti.sin(x[i] * x[j])

    mix()
    for row in range(5):
        ti.ad.clear_all_gradients()
        y.grad[row] = 1
        mix.grad()
        assert_values(x.grad, complex_step(lambda v, row=row: np.sin(v[row] * v).sum(), values))


def test_locals_that_cross_loops_are_worked_out_again(engine):
    values = uniform(N)
    x, count, loss = field_of(values), integers_of(N - 2), field_of(0.0)

    @ti.kernel
    def run() -> float:
        total = x[0]
        for i in range(count[None]):
            total += x[i] ** 2
        total = total * ti.sin(total)
        ti.loop_config(serialize=True)
        for i in range(3):
            total = total * x[i]
        for i in x:
            loss[None] += x[i] / total
        return total

    def model(v):
        total = v[0] + (v[:-2] ** 2).sum()
        return v.sum() / (total * np.sin(total) * v[:3].prod())

    loss.grad[None] = 1
    assert run.grad() is None
    assert_values(x.grad, complex_step(model, values))


def test_steps_indexed_by_time_in_reverse_order(engine):
    start = uniform(N)
    x = field_of(np.vstack([start, np.zeros((6, N))]))

    @ti.data_oriented
    class Chain:
        @ti.kernel
        def step(self, state: ti.template(), source: int, target: int):
            for i in range(N):
                state[target, i] = ti.sin(state[source, i] * state[source, (i + 1) % N])

    def model(v):
        for _ in range(6):
            v = np.sin(v * np.roll(v, -1))
        return v[3]

    chain = Chain()
    for t in range(6):
        chain.step(x, t, t + 1)
    x.grad[6, 3] = 1
    for t in reversed(range(6)):
        chain.step.grad(x, t, t + 1)
    assert_values(x.grad, np.vstack([complex_step(model, start), np.zeros((6, N))]))


def test_overwrites_that_lose_nothing_needed_are_accepted(engine):
    values = uniform((N, 4))
    x, y = field_of(values), field_of(np.ones(N))

    @ti.kernel
    def run():
        for i in y:
            y[i] = 3 * y[i] + x[i, 0]
            for j in range(3):
                x[i, j + 1] = x[i, j] ** 2

    run()
    y.grad.fill(1)
    x.grad.from_numpy(np.tile([0.0, 0, 0, 1], (N, 1)))
    run.grad()
    assert_values(y.grad, np.full(N, 3.0))
    assert_values(x.grad, np.column_stack([1 + 8 * values[:, 0] ** 7, np.zeros((N, 3))]))


def test_a_lost_value_that_meets_an_adjoint_is_an_error(interpreter):
    x, y, count = field_of(uniform((2, N))), field_of(uniform(N)), integers_of(0)

    @ti.kernel
    def in_place():
        for i in y:
            y[i] = y[i] ** 2  # here

    @ti.kernel
    def clamp():
        for i in y:
            if y[i] > 1:
                y[i] = 1  # here

    @ti.kernel
    def running_sum():
        for i in y:
            for t in range(2):
                y[i] += 1  # here
                x[t, i] = y[i] ** 2

    @ti.kernel
    def later_loop():
        for i in y:
            x[0, i] = y[i] ** 2
        for i in y:
            y[i] = 0  # here

    @ti.kernel
    def one_of_two_rows():
        for i in y:
            y[i] = x[0, i] * x[1, i]
        for i in y:
            x[1, i] = 0  # here

    @ti.kernel
    def through_a_local():
        old = y[0]
        y[0] = 2  # here
        for i in y:
            x[0, i] = old**2

    @ti.kernel
    def bound():
        for i in range(count[None]):
            x[0, i] = y[i]
        count[None] = 0  # here

    @ti.kernel
    def rows(source: int, target: int):
        for i in y:
            x[target, i] = x[source, i] ** 2  # here

    rows.grad(0, 1)
    x.grad.fill(1)
    y.grad.fill(1)
    kernels = in_place, clamp, running_sum, later_loop, one_of_two_rows, through_a_local, bound
    for kernel in (*(each.grad for each in kernels), lambda: rows.grad(1, 1)):
        with refused(pullback.GradientError, "reads and then overwrites, so it is no longer in memory. Launch it"):
            kernel()
    assert_values(x.grad, np.ones((2, N)))
    assert_values(y.grad, np.ones(N))


def test_a_lost_value_is_harmless_where_its_adjoint_is_zero(engine):
    values = uniform(N)
    x, y, z, count = field_of(values), field_of(uniform(N, 1)), field_of(np.zeros(N)), integers_of(0)

    @ti.kernel
    def run():
        for i in x:
            z[i] = x[i] ** 3
            if i != 4:
                y[i] = ti.log(y[i] - 0.4) * x[i]
                while y[i] > -5 and y[i] != 7:
                    y[i] -= x[i] ** 2  # here
            else:
                y[i] = 2 * y[i]
        count[None] = 5

    run()
    z.grad.fill(1)
    y.grad[4] = 1
    run.grad()
    assert_values(x.grad, 3 * values**2)
    assert_values(y.grad, 2 * np.eye(N)[4])
    z.grad.fill(1)
    y.grad[5] = 1
    with refused(pullback.GradientError, "needs a value of y that run reads and then overwrites"):
        run.grad()
    assert_values(x.grad, 3 * values**2)
    assert_values(y.grad, 2 * np.eye(N)[4] + np.eye(N)[5])
    assert_values(z.grad, np.ones(N))


def test_what_the_launch_stored_before_overwriting_it_is_worked_out_again(engine):
    values, cells = uniform(N), np.arange(N) % 4
    x, where, grid, loss = field_of(values), integers_of(cells), field_of(uniform(4)), field_of(0.0)

    @ti.kernel
    def run():
        for k in grid:
            grid[k] = 0
        for i in x:
            grid[where[i]] += x[i] ** 2
        for k in grid:
            grid[k] = ti.sin(grid[k])
            if grid[k] < -0.5:
                grid[k] = 0
        for i in x:
            loss[None] += grid[where[i]] * x[i]
        for k in grid:
            grid[k] = -1

    def model(v):
        sines = np.sin(np.eye(4)[cells].T @ v**2)
        return (np.where(sines.real < -0.5, 0, sines)[cells] * v).sum()

    run()
    loss.grad[None] = 1
    run.grad()
    assert_values(x.grad, complex_step(model, values))


def test_an_overwrite_through_an_index_from_data(engine):
    values = uniform(8)
    x, y, targets = field_of(values), field_of(np.zeros(4)), integers_of([7, 5, 6, 4])

    @ti.kernel
    def run():
        for i in y:
            y[i] = x[i] ** 2
            x[targets[i]] = ti.sin(x[i])  # here

    run()
    y.grad.fill(1)
    x.grad[5] = 1
    run.grad()
    assert_values(x.grad, np.append(2 * values[:4] + np.cos(values[:4]) * np.eye(4)[1], np.zeros(4)))
    for victim in (2, 0):
        targets[2] = victim
        run()
        y.grad.fill(1)
        with refused(pullback.GradientError, "needs a value of x that run reads and then overwrites"):
            run.grad()


def test_counters_are_wound_back(interpreter):
    values = uniform(N)
    x, kept, count, clock = field_of(values), field_of(np.zeros((3, 2 * N))), integers_of(2), integers_of(1)

    @ti.kernel
    def append():
        for i in x:
            if x[i] > 1:
                kept[clock[None], ti.atomic_add(count[None], 1)] = x[i] ** 2
        clock[None] += 1

    append()
    seed = uniform((3, 2 * N), 1)
    kept.grad.from_numpy(seed)
    append.grad()
    assert_values(x.grad, np.where(values > 1, 2 * values * seed[1, 1 + np.cumsum(values > 1)], 0))
    assert (count[None], clock[None]) == (2 + (values > 1).sum(), 2)


@pytest.mark.parametrize("engine", ["4_lanes", "cuda"], indirect=True)
def test_the_order_in_which_threads_came_is_lost(engine):
    x, y, z = field_of(uniform(N)), field_of(np.zeros(N)), field_of(np.zeros(N))

    @ti.kernel
    def append():
        count = 0
        for i in x:
            y[ti.atomic_add(count, 1)] = x[i] ** 2  # here
            z[i] = 3 * x[i]

    append()
    z.grad.fill(1)
    append.grad()
    assert_values(x.grad, np.full(N, 3.0))
    y.grad[2] = 1
    with refused(pullback.GradientError, "the order in which threads came"):
        append.grad()


def test_an_extreme_credits_the_earliest_contributor_that_equals_it(engine):
    values = np.full((N, 3), 5.0)
    values[[7, 7, 17], [1, 2, 0]] = 1
    x, least, most = field_of(values), field_of([9.0, 0.0]), field_of(np.zeros(N))

    @ti.kernel
    def run():
        for i in most:
            for j in range(3):
                ti.atomic_min(least[0], 2 * x[i, j])
                ti.atomic_min(least[1], x[i, j])
        for i in most:
            ti.atomic_min(least[0], x[i, 0] + 1)
            for j in range(3):
                ti.atomic_max(most[i], x[i, j] ** 2)

    run()
    least.grad.fill(1)
    most.grad.fill(1)
    run.grad()
    expected = 10 * np.eye(3)[values.argmax(axis=1)]
    expected[7, 1] = 2
    assert_values(x.grad, expected)
    assert_values(least.grad, [0, 1])
    assert_zero(most.grad)


def test_random_numbers_are_those_of_the_launch_with_the_same_arguments(engine):
    x, y = field_of(np.ones(N)), field_of(np.zeros((3, N)))

    @ti.kernel
    def noisy(t: int):
        for i in x:
            y[t, i] = x[i] * ti.random()  # here

    noisy(0)
    noisy(1)
    y.grad.fill(1)
    noisy.grad(1)
    noisy.grad(0)
    assert_values(x.grad, y.to_numpy().sum(axis=0))
    with refused(pullback.GradientError, "noisy.grad() needs the random numbers"):
        noisy.grad(2)
    noisy(0)
    noisy(0)
    noisy.grad(0)
    y.grad.fill(1)
    with refused(pullback.GradientError, "only known for its last launch"):
        noisy.grad(0)


def test_in_a_mode_a_lost_value_is_refused_whatever_its_adjoint(engine):
    values = uniform(4)
    x, least, loss, targets = field_of(np.tile(values, 2)), field_of(9.0), field_of(0.0), integers_of([4, 5, 6, 7])

    @ti.kernel
    def run():
        for i in targets:
            ti.atomic_min(least[None], x[i] ** 3)
            x[targets[i]] = 0  # here

    def second_derivative(seed):
        with ti.ad.FwdMode(loss, x, seed=np.ones(8)):
            run()
            least.grad[None] = seed
            run.grad()
            loss[None] = x.grad[values.argmin()]
        return loss.dual[None]

    assert second_derivative(1) == pytest.approx(6 * values.min())
    targets[0] = 0
    with refused(pullback.GradientError, "needs a value of x"):
        second_derivative(0)


def test_ndarrays(engine):
    values = uniform((N, 2))
    x, y = ti.Vector.ndarray(2, float, N, needs_grad=True), ti.ndarray(float, N, needs_grad=True)

    @ti.kernel
    def weigh(a: ti.types.ndarray(), weights: ti.types.ndarray(), b: ti.types.ndarray()):
        for i in a:
            b[i] = weights[i] * a[i].norm_sqr()

    x.from_numpy(values)
    y.grad.fill(1)
    weigh.grad(x, np.arange(N, dtype=float), y)
    assert_values(x.grad, 2 * values * np.arange(N)[:, None])
