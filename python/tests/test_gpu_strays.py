"""An index that leaves its axis but stays in its field, which the host hears of after it has sent later launches."""

import numpy as np
import pytest
from support import assert_gpu_agrees, field_of, integers_of, refused, uniform

import pullback
import pullback.taichi as ti

ROWS, COLUMNS = 5, 12

pytestmark = pytest.mark.filterwarnings("ignore:.*another element of the field:pullback.PullbackWarning")


class Rows:
    """Kernels that name one row, and reach the next with a `shift` of `COLUMNS`."""

    def __init__(self):
        x, y = self.x, self.y = field_of(uniform((ROWS, COLUMNS))), field_of(uniform(COLUMNS, 1))
        loss = self.loss = field_of(0.0)

        @ti.kernel
        def read(row: int, shift: int):
            for j in y:
                y[j] = ti.sin(y[j] + x[row, j + shift] ** 2)

        @ti.kernel
        def store(row: int, shift: int):
            for j in y:
                x[row, j + shift] = 0.5 + y[j] ** 2

        @ti.kernel
        def add(row: int, shift: int):
            for j in y:
                x[row, j // 3 + shift] += 0.1 * y[j] ** 2

        @ti.kernel
        def bend(row: int):
            for j in y:
                x[row, j] = ti.cos(x[row, j]) + 0.1 * y[j]

        @ti.kernel
        def measure():
            for j in y:
                loss[None] += y[j] ** 2
            for i, j in x:
                loss[None] += x[i, j] ** 2

        self.read, self.store, self.add, self.bend, self.measure = read, store, add, bend, measure

    def results(self):
        return [array.to_numpy() for array in (self.x, self.y, self.x.grad, self.y.grad)]


@pytest.mark.parametrize("kind", ["read", "store", "add"])
@pytest.mark.parametrize("earlier", [False, True], ids=["untouched", "needed"])
def test_later_launches_overwrite_a_strays_cells(kind, earlier, retain_grad):
    def program():
        rows = Rows()
        with ti.ad.Tape(rows.loss, retain_grad=retain_grad):
            if earlier:
                rows.read(2, 0)
            getattr(rows, kind)(1, COLUMNS)
            rows.store(2, 0)
            rows.bend(2)
            rows.measure()
        return rows.results()

    assert_gpu_agrees(program)


@pytest.mark.parametrize("options", [{}, {"retain_grad": False}, {"memory_limit": 6000}], ids=str)
def test_random_sequences_of_strays_and_host_writes(options):
    def program():
        rows, results = Rows(), []
        for seed in range(8):
            random = np.random.default_rng(seed)
            with ti.ad.Tape(rows.loss, **options):
                for _ in range(30):
                    kind = random.choice(["read", "store", "add", "bend", "write"], p=[0.3, 0.2, 0.2, 0.25, 0.05])
                    row = int(random.integers(1, ROWS - 1))
                    if kind == "write":
                        rows.x[row, int(random.integers(COLUMNS))] = 0.7
                    elif kind == "bend":
                        rows.bend(row)
                    else:
                        getattr(rows, kind)(row, COLUMNS * int(random.integers(-1, 2)))
                rows.measure()
            results += rows.results()[:3]
        return results

    assert_gpu_agrees(program)


def conflict():
    x, loss, shift = field_of(uniform((2, 6))), field_of(0.0), integers_of(6)

    @ti.kernel
    def advance():
        for j in range(6):
            x[1, j] = 2 * x[0, 5 - j + shift[None]]  # here
        loss[None] = x[1, 0]

    return advance, loss


def test_a_conflict_is_an_error_on_a_tape(gpu):
    advance, loss = conflict()
    with refused(pullback.GradientError, "leaves its axis"), ti.ad.Tape(loss):
        advance()
        advance()


def test_a_conflict_is_a_race_without_one(gpu):
    advance, _ = conflict()
    with refused(pullback.DataRace, "leaves its axis"):
        for _ in range(3):
            advance()
        ti.sync()
    ti.init(default_fp=ti.f64, check_out_of_bound=False)
    advance, loss = conflict()
    advance()
    assert loss[None] != 0


@pytest.mark.parametrize("options", [{}, {"memory_limit": 1_500_000}], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_launches_that_stray_and_outgrow_their_room_at_once(options, deterministic):
    width, threads = 2000, 4

    def program():
        x, y, loss = field_of(uniform((3, width))), field_of(uniform(threads, 1)), field_of(0.0)
        trips, random, results = integers_of([1, 30, 0, 7]), np.random.default_rng(1), []

        @ti.kernel
        def read(row: int, shift: int, scale: int):
            for i in y:
                for k in range(trips[i] * scale):
                    y[i] += 0.01 / (1 + y[i] * x[row, shift + (k * 37 + i) % width] ** 2)

        @ti.kernel
        def add(row: int, shift: int, scale: int):
            for i in y:
                for k in range(trips[i] * scale):
                    x[row, shift + k * 37 % width] += 0.01 * y[i] ** 2

        @ti.kernel
        def measure():
            for i in y:
                loss[None] += y[i] ** 2

        for most in (2, 6):
            with ti.ad.Tape(loss, **options):
                for _ in range(14):
                    row, target, scale = map(int, random.integers(0, [3, 3, most]))
                    (read, add)[random.integers(2)](row, (target - row) * width, scale)
                measure()
            results += [array.to_numpy() for array in (x, y, x.grad, y.grad)]
        return results

    assert_gpu_agrees(program, deterministic=deterministic)


def test_strays_in_a_replaced_call_and_its_partner():
    def program():
        rows = Rows()

        @ti.ad.grad_replaced
        def step():
            rows.add(1, COLUMNS)

        @ti.ad.grad_for(step)
        def reverse_step():
            rows.add.grad(1, COLUMNS)
            rows.store(2, COLUMNS)

        with ti.ad.Tape(rows.loss):
            rows.read(2, 0)
            rows.read(2, COLUMNS)
            step()
            rows.bend(2)
            rows.measure()
        return rows.results()

    assert_gpu_agrees(program)
