"""An f32 that gets very many terms keeps its digits. One by one, 2^21 terms of 0.1 would be 1% out."""

import numpy as np
import pytest
from support import assert_values, field_of, integers_of, use_engine

import pullback.taichi as ti

TERM = float(np.float32(0.1))
TOLERANCE = 2e-4


@pytest.fixture(params=["interpreter", "8_lanes", "16_lanes", "cuda"])
def count(request, monkeypatch):
    """As many terms as the engine adds in a moment. The fewest would be 0.2% out."""
    use_engine(monkeypatch, request.param)
    ti.init()
    yield 2**21 if "lanes" in request.param else 2**18
    ti.reset()


@pytest.mark.parametrize("serial", [False, True], ids=["parallel", "serial"])
def test_a_parameter_that_data_picks_from_a_large_table(count, serial):
    w, loss = ti.Vector.field(2, ti.f32, 2**16, needs_grad=True), field_of(0.0, ti.f32)
    material = integers_of([7] * 15 + [60_000])
    w.fill(1)

    @ti.kernel
    def measure(n: int):
        ti.loop_config(serialize=serial)
        for i in range(n):
            loss[None] += 0.1 * w[material[i % 16]][1]

    with ti.ad.Tape(loss):
        measure(count)
    expected = np.zeros((2**16, 2))
    expected[[7, 60_000], 1] = TERM * count * np.array([15, 1]) / 16
    assert_values(loss, TERM * count, TOLERANCE)
    assert_values(w.grad, expected, TOLERANCE)


def test_a_local_sum_and_the_adjoint_of_what_its_loops_share(count):
    w, loss, rounds = field_of(1.0, ti.f32), field_of(0.0, ti.f32), integers_of([count // 4, 3, 0])

    @ti.kernel
    def measure():
        for i in rounds:
            total, scale = 0.0, w[None]
            for _ in range(rounds[i]):
                for k in range(5):
                    if k != i:
                        total += 0.1 * scale
            loss[None] += total

    with ti.ad.Tape(loss):
        measure()
    with ti.ad.FwdMode(loss, w):
        loss[None] = 0
        measure()
    for result in (loss, w.grad, loss.dual):
        assert_values(result, TERM * (count + 12), TOLERANCE)


def test_rows_that_are_cleared_and_then_filled_by_one_iteration(count):
    bins, where = field_of(np.ones((2, 3)), ti.f32), integers_of([0, 2])

    @ti.kernel
    def fill(n: int):
        for row in range(2):
            for k in range(3):
                bins[row, k] = 0
            for i in range(n * row):
                bins[row, where[i % 2]] += 0.1

    fill(count)
    assert_values(bins, TERM * count / 2 * np.array([[0, 0, 0], [1, 0, 1]]), TOLERANCE)


def test_a_gather_from_the_field_that_it_writes(count):
    x, loss, source = field_of(np.ones(count + 1), ti.f32), field_of(0.0, ti.f32), integers_of(0)

    @ti.kernel
    def spread(first: int):
        for i in range(count):
            x[first + i] = 0.1 * x[ti.min(source[None] * i, first - 1)]
            loss[None] += x[first + i]

    with ti.ad.Tape(loss):
        spread(1)
    assert x.grad[0] == pytest.approx(TERM * count, rel=TOLERANCE)


def test_a_sum_that_is_looked_at_is_left_alone_in_its_replay_too(count):
    x, loss, steps = field_of(0.1, ti.f32), field_of(0.0, ti.f32), 20_000
    running = field_of(np.zeros(steps), ti.f32, needs_grad=False)

    @ti.kernel
    def measure():
        total = 0.0
        ti.loop_config(serialize=True)
        for i in range(steps):
            total += x[None]
            running[i] = total
        loss[None] = total**2

    with ti.ad.Tape(loss):
        measure()
    expected = np.cumsum(np.full(steps, TERM, np.float32), dtype=np.float32)
    np.testing.assert_array_equal(running.to_numpy(), expected)
    assert_values(x.grad, 2.0 * steps * float(expected[-1]), 2e-5)


def test_the_bits_do_not_depend_on_the_threads():
    def run(threads):
        ti.init(deterministic=True, cpu_max_num_threads=threads)
        rows, total, where = ti.field(ti.f32, (64, 2)), ti.field(ti.f32, ()), integers_of([0, 1, 1])

        @ti.kernel
        def fill(n: int):
            for row in range(64):
                for i in range(n):
                    rows[row, where[i % 3]] += 0.1
            for _ in range(64 * n):
                total[None] += 0.1

        fill(3 * 2**15)
        assert_values(rows, np.tile(TERM * 2**15 * np.array([1, 2]), (64, 1)), TOLERANCE)
        assert_values(total, TERM * 3 * 2**21, TOLERANCE)
        return rows.to_numpy().tobytes(), total[None]

    assert run(1) == run(3)
