"""Launches that outgrow their room pause the GPU's queue, and are undone and sent again."""

import numpy as np
import pytest
import simulator
from support import assert_gpu_agrees, field_of, integers_of, uniform

import pullback.taichi as ti

N = 40


def uneven_trips(most, seed=0):
    trips = np.random.default_rng(seed).integers(0, 4, N)
    trips[[3, N - 1]] = most, most // 2
    return trips


class Loops:
    """Kernels whose needs depend on `trips`, which the host does not see."""

    def __init__(self, most, cells=N):
        self.x, self.y, self.loss = field_of(uniform(N)), field_of(uniform(cells, 1)), field_of(0.0)
        self.trips = integers_of(uneven_trips(most))
        x, y, loss, trips = self.x, self.y, self.loss, self.trips

        @ti.kernel
        def stack(extra: int):
            for i in x:
                v, k = x[i], 0
                while k < trips[i] + extra:
                    v = v + 0.05 * ti.sin(v * x[i])
                    k += 1
                # The reverse adds to a gradient before it pushes, so a retry must undo that.
                y[i] += 0.1 * v + 0.2 * x[i]
                loss[None] += 0.01 * v

        @ti.kernel
        def keep(extra: int):
            for i in x:
                y[i] += 0.1 * x[i]
                k = 0
                while k < trips[i] + extra:
                    x[i] += 0.05 * ti.sin(x[i] * x[i])
                    k += 1

        @ti.kernel
        def scatter(extra: int):
            for i in x:
                k = 0
                while k < trips[i] + extra:
                    y[(i * 131 + k * 17) % cells] += 0.01 * x[i] * x[(i + k) % N]
                    k += 1

        @ti.kernel
        def mix():
            for i in x:
                x[i] = 0.9 * x[i] + 0.1 * ti.sin(y[i * (cells // N)] * y[(i * 131) % cells])

        @ti.kernel
        def measure():
            for i in x:
                loss[None] += x[i] ** 2 + y[i] ** 2

        self.stack, self.keep, self.scatter, self.mix, self.measure = stack, keep, scatter, mix, measure

    def results(self):
        return [self.loss[None]] + [array.to_numpy() for array in (self.x, self.y, self.x.grad, self.y.grad)]


KINDS = pytest.mark.parametrize("kind", ["stack", "keep", "scatter"])


@KINDS
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("cells", [N, 20_000], ids=["dense", "sparse"])
def test_needs_that_grow_deep_inside_a_long_queue(kind, deterministic, cells):
    def program():
        loops = Loops(most=150, cells=cells)
        with ti.ad.Tape(loops.loss):
            for step in range(24):
                getattr(loops, kind)({5: 20, 17: 90}.get(step, -148 if step < 5 else 0))
                loops.mix()
            loops.measure()
        return loops.results()

    assert_gpu_agrees(program, deterministic=deterministic)


@pytest.mark.parametrize(
    ("kind", "cells", "limit"), [("stack", N, 9000), ("keep", N, 300_000), ("scatter", 20_000, 3e6)]
)
def test_under_a_memory_limit(kind, cells, limit):
    def program():
        loops = Loops(most=100, cells=cells)
        with ti.ad.Tape(loops.loss, memory_limit=int(limit)) as tape:
            for step in range(30):
                getattr(loops, kind)(30 * (step == 11))
                loops.mix()
            loops.measure()
        assert tape.peak_bytes <= limit
        return loops.results()

    assert_gpu_agrees(program)


def test_a_reverse_by_hand():
    def program():
        loops = Loops(most=300)
        loops.y.grad.fill(1)
        for extra in (-299, 0, 60):
            loops.stack.grad(extra)
        return [loops.x.grad.to_numpy()]

    assert_gpu_agrees(program)


def test_numpy_arguments_are_written_once():
    def program():
        x, loss, visits = field_of(uniform(N)), field_of(0.0), np.ones(N, np.int32)

        @ti.kernel
        def advance(trips: ti.types.ndarray(), visits: ti.types.ndarray()):
            for i in x:
                k = 0
                while k < trips[i]:
                    visits[i] += 1
                    x[i] += 0.05 * ti.sin(x[i] * x[i])
                    k += 1
                loss[None] += x[i]

        with ti.ad.Tape(loss):
            for most in (4, 100, 600):
                advance(uneven_trips(most).astype(np.int32), visits)
        return visits, x.to_numpy(), x.grad.to_numpy()

    assert_gpu_agrees(program)


def test_inside_a_partner():
    def program():
        loops = Loops(most=200, cells=20_000)

        @ti.ad.grad_replaced
        def step(extra):
            loops.stack(extra)

        @ti.ad.grad_for(step)
        def reverse_step(extra):
            # The tape needs what this overwrites, so it is undone when the partner returns.
            loops.scatter(extra)
            loops.stack.grad(extra)

        with ti.ad.Tape(loops.loss):
            for extra in (50, 0, -199):
                loops.mix()
                step(extra)
            loops.measure()
        return loops.results()

    assert_gpu_agrees(program)


def test_a_serial_loop_with_locals_and_narrow_fields():
    def program():
        x, loss, trips = field_of(uniform(N), ti.f32), field_of(0.0, ti.f32), integers_of(uneven_trips(300))
        marks = ti.field(ti.u8, N)

        @ti.kernel
        def advance():
            total = 1.0
            ti.loop_config(serialize=True)
            for i in range(N):
                k = 0
                while k < trips[i]:
                    marks[(i + k) % N] += ti.u8(1)
                    total += 0.001 * x[i]
                    x[i] += 0.01 * ti.sin(x[i] * total)
                    k += 1
            for i in x:
                loss[None] += total * x[i]

        with ti.ad.Tape(loss):
            advance()
            advance()
        return marks.to_numpy(), x.to_numpy(), x.grad.to_numpy()

    assert_gpu_agrees(program, 1e-4, default_fp=ti.f32)


@pytest.mark.simulated
@KINDS
def test_these_loops_do_pause_and_later_tapes_have_learnt(gpu, kind):
    ti.init(default_fp=ti.f64, deterministic=True)
    loops = Loops(most=400)

    def run():
        with ti.ad.Tape(loops.loss):
            getattr(loops, kind)(0)
            loops.measure()

    first, second, third = (simulator.count(run) for _ in range(3))
    assert first.kernels_run > second.kernels_run + 4 and second.kernels_run == third.kernels_run


@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:.*another element of the field:pullback.PullbackWarning")
def test_many_pauses_in_a_row_cost_in_proportion(gpu):
    x, loss, shift = field_of(uniform((3, 4))), field_of(0.0), integers_of(4)

    @ti.kernel
    def stray():
        for j in range(4):
            loss[None] += x[0, j + shift[None]] ** 2

    def run(steps):
        with ti.ad.Tape(loss):
            for _ in range(steps):
                stray()
        np.testing.assert_allclose(x.grad.to_numpy()[1], 2 * steps * x.to_numpy()[1])

    few, many = (simulator.count(lambda steps=steps: run(steps)) for steps in (30, 120))
    assert many.copies_to_host >= 120 and many.kernels_run < 4.5 * few.kernels_run


def test_sparse_writes_save_little_of_a_large_field(gpu):
    cells, steps = 100_000, 20
    x, loss, places = ti.field(float, cells, needs_grad=True), field_of(0.0), integers_of(np.arange(8) * 12_001)

    @ti.kernel
    def square():
        for i in places:
            x[places[i]] = 0.5 + 0.4 * x[places[i]] ** 2

    @ti.kernel
    def measure():
        for i in places:
            loss[None] += x[places[i]]

    x.fill(1)
    with ti.ad.Tape(loss) as tape:
        for _ in range(steps):
            square()
        measure()
    value, slope = 1.0, 1.0
    for _ in range(steps):
        value, slope = 0.5 + 0.4 * value**2, slope * 0.8 * value
    chosen = np.isin(np.arange(cells), places.to_numpy())
    np.testing.assert_allclose(x.to_numpy(), np.where(chosen, value, 1))
    np.testing.assert_allclose(x.grad.to_numpy(), np.where(chosen, slope, 0))
    assert tape.peak_bytes < cells


def run_keeps(loops, extras, **options):
    loops.x.from_numpy(uniform(N))
    loops.y.fill(0)
    with ti.ad.Tape(loops.loss, **options) as tape:
        for extra in extras:
            loops.keep(extra)
        loops.measure()
    return tape


@pytest.mark.parametrize("memory_limit", [None, 200_000])
def test_one_long_launch_does_not_make_later_tapes_costly(gpu, memory_limit):
    ti.init(default_fp=ti.f64)
    loops = Loops(3)
    before = run_keeps(loops, [0] * 20, memory_limit=memory_limit).peak_bytes
    expected = loops.results()
    assert run_keeps(loops, [2000]).peak_bytes > 2000 * N * 8
    for _ in range(2):
        after = run_keeps(loops, [0] * 20, memory_limit=memory_limit).peak_bytes
        for got, wanted in zip(loops.results(), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-12)
    assert after <= 1.5 * before


def test_one_long_launch_does_not_make_the_rest_of_its_tape_costly(gpu):
    ti.init(default_fp=ti.f64)
    alone = run_keeps(Loops(3), [500]).peak_bytes
    assert run_keeps(Loops(3), [500] + [0] * 100).peak_bytes < 2 * alone


def test_kept_values_give_the_same_gradient_after_their_pool_has_shrunk():
    def run():
        loops = Loops(30)
        run_keeps(loops, [300, 0, 0, 20, 0, 0])
        return loops.results()

    assert_gpu_agrees(run)


@pytest.mark.simulated
def test_a_launch_runs_though_the_room_that_an_earlier_one_needed_is_not_there(gpu):
    ti.init(default_fp=ti.f64)
    loops = Loops(3)
    run_keeps(loops, [5000, 0])
    expected = loops.x.grad.to_numpy()
    ti.init(default_fp=ti.f64)
    loops = Loops(3)
    loops.y.fill(0)
    with ti.ad.Tape(loops.loss):
        loops.keep(5000)
        ti.sync()
        with simulator.leaving(3 << 20):
            loops.keep(0)
            ti.sync()
        loops.measure()
    np.testing.assert_allclose(loops.x.grad.to_numpy(), expected, rtol=1e-12)
