"""Kernels that are compiled in several pieces, and that are too large to compare all their accesses in pairs."""

import numpy as np
import pytest
from support import field_of, integers_of, uniform, use_engine

import pullback.taichi as ti

ROWS = 21


@pytest.fixture(autouse=True)
def _threaded_machine_code(monkeypatch):
    use_engine(monkeypatch, "4_lanes")
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


def choices(columns, below):
    return np.random.default_rng(0).integers(0, below, (ROWS, columns))


def test_gathers_in_unrolled_branches():
    columns = 300
    values, picks = uniform((ROWS, columns)), choices(columns, columns)
    x, order, loss = field_of(values), integers_of(picks), field_of(0.0)

    @ti.kernel
    def add_chosen():
        for i in range(ROWS):
            for k in ti.static(range(columns)):
                if order[i, k] % 3 != 0:
                    loss[None] += x[i, order[i, k]] ** 2

    with ti.ad.Tape(loss):
        add_chosen()
    counts = np.array([np.bincount(row[row % 3 != 0], minlength=columns) for row in picks])
    assert loss[None] == pytest.approx((counts * values**2).sum())
    np.testing.assert_allclose(x.grad.to_numpy(), 2 * counts * values)


def test_hundreds_of_early_exits():
    steps = 300
    values, stops = uniform((ROWS, steps), low=0.99, high=1.01), choices(1, steps + 50)
    x, stop, loss = field_of(values), integers_of(stops), field_of(0.0)

    @ti.func
    def product_until_stop(i):
        product = 1.0
        for k in ti.static(range(steps)):
            if stop[i, 0] == k:
                return 2 * product
            product *= x[i, k]
        return product

    @ti.kernel
    def add_products():
        for i in range(ROWS):
            loss[None] += product_until_stop(i)

    with ti.ad.Tape(loss):
        add_products()
    used = np.arange(steps) < stops
    products = np.where(used, values, 1).prod(axis=1, keepdims=True) * np.where(stops < steps, 2, 1)
    assert loss[None] == pytest.approx(products.sum())
    np.testing.assert_allclose(x.grad.to_numpy(), used * products / values)


def test_updates_in_place(retain_grad):
    steps = 300
    starts, factors = uniform(ROWS), uniform((ROWS, steps), seed=1)
    y, x, loss = field_of(starts), field_of(factors), field_of(0.0)

    @ti.kernel
    def multiply():
        for i in y:
            for k in ti.static(range(steps)):
                y[i] = y[i] * x[i, k]
            loss[None] += y[i]

    with ti.ad.Tape(loss, retain_grad=retain_grad):
        multiply()
    products = starts * factors.prod(axis=1)
    np.testing.assert_allclose(y.to_numpy(), products)
    np.testing.assert_allclose(y.grad.to_numpy(), products / starts)
    np.testing.assert_allclose(x.grad.to_numpy(), products[:, None] / factors)


def test_a_loop_that_carries_many_values_and_grows_its_stack_from_a_piece():
    width = 200
    values, trips = uniform((ROWS, width), low=0.99, high=1.01), 60 * choices(1, 4)
    x, counts, loss = field_of(values), integers_of(trips), field_of(0.0)

    @ti.kernel
    def raise_to_powers():
        for i in range(ROWS):
            bases = ti.Vector([x[i, k] for k in ti.static(range(width))])
            powers = bases
            for _ in range(counts[i, 0]):
                powers *= bases
            loss[None] += powers.sum()

    with ti.ad.Tape(loss):
        raise_to_powers()
    assert loss[None] == pytest.approx((values ** (trips + 1)).sum())
    np.testing.assert_allclose(x.grad.to_numpy(), (trips + 1) * values**trips)


def test_a_thousand_branches_on_gathered_values():
    rows, columns = 21, 1200
    x, order, totals = ti.field(float, (rows, columns)), ti.field(int, columns), ti.field(float, rows)

    @ti.kernel
    def add_chosen():
        for i in totals:
            total = 0.0
            for k in ti.static(range(columns)):
                if x[i, order[k]] > 4:
                    total += x[i, k]
            totals[i] = total

    random = np.random.default_rng(0)
    values, shuffled = random.integers(0, 10, (rows, columns)), random.permutation(columns)
    x.from_numpy(values)
    order.from_numpy(shuffled)
    add_chosen()
    np.testing.assert_array_equal(totals.to_numpy(), (values * (values[:, shuffled] > 4)).sum(axis=1))
