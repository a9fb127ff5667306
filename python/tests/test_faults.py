"""Bad indices, divisions by zero and loop bounds that overflow are errors, unless their values are thrown away."""

import numpy as np
import pytest
from support import assert_values, complex_step, field_of, integers_of, one_warning, refused, uniform

import pullback
import pullback.taichi as ti

X = uniform(19)
GRID = uniform((5, 7))


def finish(kernel, *arguments):
    kernel(*arguments)
    ti.sync()


@pytest.mark.parametrize("index", [-1, 19, 2**32 + 3, -(2**62)])
def test_a_store_outside_touches_nothing(engine, index):
    surroundings = np.zeros(3 * 19)

    @ti.kernel
    def scatter(target: ti.types.ndarray(), where: ti.types.ndarray()):
        for i in where:
            target[where[i]] = 1  # here

    with refused(pullback.OutOfRange, "axis 0 runs from 0 to 18"):
        finish(scatter, surroundings[19:38], np.array([4] * 10 + [index]))
    assert not np.delete(surroundings, 19 + 4).any()
    scatter(surroundings[19:38], np.array([5]))
    assert surroundings[19 + 5] == 1


def test_a_used_load_from_outside_is_an_error_in_every_mode(engine):
    x, loss = field_of(X), field_of(0.0)

    @ti.kernel
    def differences(shift: int):
        for i in x:
            loss[None] += x[i + shift] ** 2  # here

    with refused(pullback.OutOfRange, "x[19] is out of range"):
        finish(differences, 1)
    with refused(pullback.OutOfRange, "x[-1]"), ti.ad.Tape(loss):
        differences(-1)
    with refused(pullback.OutOfRange, "x[19]"), ti.ad.FwdMode(loss, x, seed=[1.0] * 19):
        finish(differences, 1)
    with ti.ad.Tape(loss):
        differences(0)
    assert_values(x.grad, 2 * X)


@ti.func
def limited(value):
    result = value * value
    if value > 1:
        result = ti.sin(value) * ti.exp(value)
    return result


@ti.func
def left_of(x: ti.template(), i, first, way: ti.template()):
    """A function of `x[i - 1]` from `first` on, and zero before."""
    left = x[i - 1]  # here
    result = 0.0
    if ti.static(way == "select"):
        result = ti.select(i >= first, limited(left), 0)
    elif ti.static(way == "conditional"):
        result = 0 if i < first else limited(left)
    elif ti.static(way == "and"):
        if left > 0 and i >= first:
            result = limited(left)
    elif ti.static(way == "or"):
        if not ((i < first) | (left < 0)):
            result = limited(left)
    elif ti.static(way == "overwritten"):
        result = limited(left)
        if i < first:
            result = 0
    else:
        # Only the last trip counts, and the one before hands it the value.
        carried = 0.0
        for k in range(i % 3 + 2):
            result = carried
            carried = limited(left) if k <= i % 3 and i >= first else left
            if i < first:
                carried = 0
    return result


@pytest.mark.parametrize("way", ["select", "conditional", "and", "or", "overwritten", "loop"])
def test_a_load_that_is_thrown_away_is_no_fault(engine, way):
    x, loss = field_of(X), field_of(0.0)

    @ti.kernel
    def measure(first: int):
        for i in x:
            loss[None] += left_of(x, i, first, way)

    def expected(values):
        return np.where(values > 1, np.sin(values) * np.exp(values), values**2)[:-1].sum()

    with refused(pullback.OutOfRange, "x[-1] is out of range: axis 0 runs from 0 to 18"):
        finish(measure, 0)
    with ti.ad.Tape(loss):
        measure(1)
    assert_values(loss, expected(X))
    assert_values(x.grad, complex_step(expected, X))
    if way == "select":
        with ti.ad.FwdMode(loss, x, seed=[1.0] * 19):
            measure(1)
        assert_values(loss.dual, complex_step(expected, X).sum())


def test_a_doubtful_value_crosses_into_a_later_loop_and_another_index(engine):
    x, y, where = field_of(X), field_of(np.zeros(19)), integers_of([3, 2, 1])

    @ti.kernel
    def spread(k: int, first: int):
        chosen = where[k]  # here
        value = x[chosen]
        for i in y:
            if i >= first:
                y[i] = value

    finish(spread, 70_000, 19)
    with refused(pullback.OutOfRange, "where[32770 or more]"):
        finish(spread, 70_000, 18)
    spread(1, 0)
    assert_values(y, np.full(19, X[2]))


def test_a_search_that_runs_off_its_field_ends(engine):
    x = integers_of([0, 0, 1, 0])

    @ti.kernel
    def find(start: int) -> int:
        k = start
        while x[k] == 0:  # here
            k += 1
        return k

    with refused(pullback.OutOfRange, "x[4]"):
        find(3)
    assert find(0) == 2


@pytest.mark.parametrize("checks", [None, True, False])
def test_a_stray_that_is_thrown_away_is_silent_although_it_meets_a_store(engine, checks):
    ti.init(default_fp=ti.f64, check_out_of_bound=checks)
    x, loss = field_of(GRID), field_of(0.0)

    @ti.kernel
    def advance(t: int):
        for i in range(7):
            x[t + 1, i] = ti.select(i < 6, x[t, i + 1], 1) * x[t, i]
            loss[None] += x[t, i]

    def expected(row):
        return row.sum() + (np.append(row[1:], 1) * row).sum()

    finish(advance, 0)
    with ti.ad.Tape(loss):
        advance(0)
        advance(1)
    np.testing.assert_allclose(x.grad.to_numpy()[0], complex_step(expected, GRID[0]))


@pytest.mark.parametrize("doubtful", [False, True])
def test_a_stray_that_is_used_has_its_gradient_and_one_warning(engine, doubtful):
    x, loss = field_of(GRID), field_of(0.0)

    @ti.kernel
    def measure(rows: int):
        for i, j in ti.ndrange(5 if doubtful else 4, 7):
            right = x[i, j + 1]  # here
            loss[None] += ti.select(i < rows or not doubtful, right**2, 0)

    with one_warning("7] is out of range: axis 1 runs from 0 to 6"):
        for _ in range(2):
            with ti.ad.Tape(loss):
                measure(4)
    assert_values(x.grad, 2 * GRID * ((np.arange(35) - 1) % 35 < 28).reshape(5, 7))
    if doubtful:
        with refused(pullback.OutOfRange, "x[_, 7]"):
            finish(measure, 5)


def test_each_axis_of_a_local_or_an_element_is_checked(engine):
    v = ti.Vector.field(3, float, 2)
    v[1] = [1, 2, 3]

    @ti.kernel
    def entry(i: int, j: ti.i64, guard: bool) -> float:
        m = ti.Matrix([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        return ti.select(guard, -1, m[i, j])  # here

    @ti.kernel
    def component(k: int) -> float:
        return v[1][k]  # here

    @ti.kernel
    def write(k: int):
        unused = ti.Vector([0, 0])
        unused[k] += 1  # here

    for i, j, text in [(0, 3, "index 3 is out of range for axis 1"), (2, 0, "axis 0 of a 2 x 3"), (0, 2**32, "more")]:
        assert entry(i, j, True) == -1
        with refused(pullback.OutOfRange, text):
            entry(i, j, False)
    with refused(pullback.OutOfRange, "index -1 is out of range for a vector of 3"):
        component(-1)
    with refused(pullback.OutOfRange, "a vector of 2"):
        finish(write, 2)
    assert (entry(1, 2, False), component(2)) == (6, 3)


@pytest.mark.parametrize("checks", [None, False])
def test_an_integer_divided_by_zero(engine, checks):
    ti.init(check_out_of_bound=checks)
    a, b = integers_of([7, -7, 9] * 7), integers_of([2, 2, 0] * 7)

    @ti.kernel
    def guarded() -> int:
        total = 0
        for i in a:
            total += ti.select(b[i] != 0, a[i] // b[i], 0)
            if b[i] > 0:
                total += 100 * (a[i] % b[i])
        return total

    @ti.kernel
    def remainder():
        for i in a:
            a[i] %= b[i]  # here

    @ti.kernel
    def constants() -> ti.u64:
        seven, zero = ti.u64(7), ti.u64(0)
        return seven // zero  # here

    @ti.kernel
    def bound(n: int):
        for i in range(21 // n):  # here
            b[i] = 1

    assert guarded() == 7 * (3 - 4 + 200)
    for launch in ([remainder], [constants], [bound, 0]):
        with refused(ZeroDivisionError, "divided by zero"):
            finish(*launch)
    assert b[0] == 2


@pytest.mark.parametrize("serial", [False, True])
def test_a_loop_bound_that_overflows(engine, serial):
    sizes = field_of([2**31 + 1, 3], ti.i64, needs_grad=False)

    @ti.kernel
    def count(a: int, b: int, wide: ti.i64, k: int) -> int:
        trips = 0
        product, hashed = a * b, a * 1103515245 % 2
        ti.loop_config(serialize=serial)
        for _ in ti.grouped(ti.ndrange(product, (a, a + 2), wide, sizes[k], hashed + 1)):  # here
            trips += 1
        return trips

    for arguments in [(65536, 65536, 1, 1), (2**31 - 1, 1, 1, 1), (2, 1, 2**32 + 1, 1), (2, 1, 1, 0)]:
        with refused(pullback.InvalidArgument, "a bound of a loop does not fit in i32"):
            count(*arguments)
    assert count(4, 2, 5, 1) == 8 * 2 * 5 * 3


def test_constant_bounds_that_overflow(interpreter):
    ti.init(default_ip=ti.i64)

    @ti.kernel
    def count(step: ti.template()) -> int:
        trips = 0
        for _ in range(2**31 - 2, 2**31 + 4, step):  # here
            trips += 1
        return trips

    for step in (1, 2):
        with refused((pullback.Error, ti.TaichiCompilationError), "fit in i32"):
            count(step)


@pytest.mark.parametrize(("dtype", "value"), [(ti.i32, 2**31), (ti.u32, -1), (ti.u8, 256), (ti.i64, -(2**63) - 1)])
def test_an_integer_that_does_not_fit_is_refused(interpreter, dtype, value):
    for array in (ti.field(dtype, 2), ti.ndarray(dtype, 2)):
        array.fill(5)
        with pytest.raises(ValueError, match=f"{value}, which does not fit in {dtype}"):
            array[0] = value
        with pytest.raises(ValueError, match="does not fit"):
            array.fill(value)
        assert array.to_numpy().tolist() == [5, 5]
    pairs = ti.Vector.field(2, dtype, ())
    with pytest.raises(ValueError, match="does not fit"):
        pairs[None] = [1, value]
    assert not pairs.to_numpy().any()


def test_additions_that_stray_onto_other_threads_rows_are_not_lost(engine):
    ti.init(check_out_of_bound=False)
    counts, shift = ti.field(int, (96, 2)), integers_of(-2 * np.arange(96))

    @ti.kernel
    def count():
        for i in shift:
            for k in range(200):
                counts[i, shift[i] + k % 2] += 1

    count()
    assert counts.to_numpy()[0].tolist() == [9600, 9600]


def test_a_sum_under_a_condition_uses_only_the_terms_that_it_takes(engine):
    x = integers_of([1, 2, 4])

    @ti.kernel
    def total(first: int, end: int, wanted: bool) -> int:
        s = 0
        ti.loop_config(serialize=True)
        for k in range(-1, end):
            term = x[k]  # here
            if k >= first:
                s += term
        return ti.select(wanted, s, -1)

    assert (total(0, 3, True), total(-1, 5, False)) == (7, -1)
    with refused(pullback.OutOfRange, "x[3]"):
        total(0, 4, True)


def test_an_index_from_python_that_leaves_its_axis_warns_once(machine_code):
    grid = field_of(GRID)
    with one_warning("leaves its axis"):
        assert grid[0, 7] == grid[0, 7] == GRID[1, 0]  # here
