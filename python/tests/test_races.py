"""Loops whose iterations meet. Each is plain Python too, which run on NumPy arrays says what the order gives."""

import numpy as np
import pytest
from support import assert_values, complex_step, field_of, integers_of, uniform, use_engine

import pullback
import pullback.taichi as ti

Field = ti.template()
ROWS, COLUMNS = 5, 9
N = ROWS * COLUMNS
X = uniform(N)
WEIGHTS = uniform((ROWS, COLUMNS), seed=1)
START = uniform((ROWS, COLUMNS), seed=2)
SHUFFLED = np.random.default_rng(3).permutation(N)
REPEATED = SHUFFLED // 3


def local_product(x: Field, y: Field, _: Field):
    product = 1.0
    for i in range(N):
        product *= x[i]
    y[0, 0] = product


def running_sum(x: Field, y: Field, _: Field):
    total = 0.0
    for i, j in ti.ndrange(ROWS, COLUMNS):
        total += x[i * COLUMNS + j]
        y[i, j] *= total


def best_so_far(x: Field, y: Field, _: Field):
    for i in range(N):
        if x[i] > y[0, 0]:
            y[0, 0] = x[i] + 0.01 * y[0, 0]


def time_steps(x: Field, y: Field, _: Field):
    for t, j in ti.ndrange(ROWS - 1, COLUMNS):
        y[t + 1, j] = y[t, j] ** 2 * x[j]


def gauss_seidel(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange(ROWS, COLUMNS):
        if 0 < i < ROWS - 1 and 0 < j < COLUMNS - 1:
            y[i, j] = x[j] * (y[i - 1, j] * y[i + 1, j] + y[i, j - 1] * y[i, j + 1]) / 2


def mirror(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange(ROWS, COLUMNS):
        y[i, j] = y[i, COLUMNS - 1 - j] * x[j]


def last_writer(x: Field, y: Field, _: Field):
    for i in range(N):
        y[0, 0] = x[i] ** 2
        y[1, i // 7] = x[i] ** 3


def same_value(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange(ROWS, 2 * COLUMNS):
        y[i, 0] = x[i] ** 2
        y[0, 1 + j // 4] = x[7] ** 3


def same_value_read_back(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange(ROWS, (1, COLUMNS)):
        y[i, 0] = x[i] ** 2
        y[i, j] *= y[i, 0]


def red_black(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange((1, ROWS - 1), (1, COLUMNS - 1)):
        if (i + j) % 2 == 1:
            y[i, j] = x[j] * (y[i - 1, j] * y[i + 1, j] + y[i, j - 1] * y[i, j + 1])


def red_black_with_corners(x: Field, y: Field, _: Field):
    for i, j in ti.ndrange((1, ROWS), (1, COLUMNS)):
        if (i + j) % 2 == 1:
            y[i, j] = x[j] * y[i - 1, j] * y[i - 1, j - 1]


def scatter(x: Field, y: Field, index: Field):
    for i in range(N):
        y[index[i] // COLUMNS, index[i] % COLUMNS] = x[i] ** 2


def same_value_scattered(x: Field, y: Field, index: Field):
    for i in range(N):
        y[index[i] // COLUMNS, index[i] % COLUMNS] = x[index[i]] ** 2


def gather_in_place(x: Field, y: Field, index: Field):
    for i, j in ti.ndrange(ROWS, COLUMNS):
        y[i, j] = y[i, index[j] % COLUMNS] * x[j]


def add_and_read(x: Field, y: Field, index: Field):
    for i in range(N):
        y[index[i] // COLUMNS, index[i] % COLUMNS] += x[i]
        if i == N // 2:
            y[ROWS - 1, 0] *= y[index[i] // COLUMNS, index[i] % COLUMNS]


def index_of_its_own_making(x: Field, y: Field, index: Field):
    for i in range(N):
        index[i] += 1
        if i >= 0:
            y[0, index[i] % COLUMNS] = x[i] * index[i]


IN_TEXT = [
    local_product,
    running_sum,
    best_so_far,
    time_steps,
    gauss_seidel,
    mirror,
    last_writer,
    same_value,
    same_value_read_back,
    red_black,
    red_black_with_corners,
]
IN_DATA = [scatter, same_value_scattered, gather_in_place, add_and_read, index_of_its_own_making]


def in_order(loop, x, index=REPEATED):
    y = START.astype(x.dtype)
    loop(x, y, index.copy())
    return y


def true_gradient(loop, index=REPEATED):
    return complex_step(lambda x: (in_order(loop, x, index) * WEIGHTS).sum(), X)


@ti.kernel
def weigh(y: Field, weights: Field, loss: Field):
    for i, j in y:
        loss[None] += y[i, j] * weights[i, j]


class Problem:
    def __init__(self):
        self.x, self.y, self.loss = field_of(X), field_of(START), field_of(0.0)
        self.index, self.weights = integers_of(REPEATED), field_of(WEIGHTS, needs_grad=False)

    def run(self, kernel):
        kernel(self.x, self.y, self.index)
        weigh(self.y, self.weights, self.loss)

    def reset(self):
        self.y.from_numpy(START)
        self.index.from_numpy(REPEATED)

    def check_tape(self, kernel, loop, index=REPEATED, **options):
        self.y.from_numpy(START)
        with ti.ad.Tape(self.loss, **options):
            self.run(kernel)
        assert_values(self.y, in_order(loop, X, index))
        assert_values(self.x.grad, true_gradient(loop, index))


@pytest.fixture(params=["4_lanes", "cuda"])
def device(request, monkeypatch):
    """Lanes on several threads, and the GPU."""
    use_engine(monkeypatch, request.param)
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


@pytest.mark.parametrize("loop", IN_TEXT + IN_DATA)
def test_a_race_gives_what_running_in_order_does(device, loop):
    problem, kernel = Problem(), ti.kernel(loop)
    if loop in IN_TEXT:
        problem.run(kernel)
        assert_values(problem.y, in_order(loop, X))
    problem.check_tape(kernel, loop)

    problem.reset()
    with ti.ad.FwdMode(problem.loss, problem.x, X.tolist()):
        problem.run(kernel)
    assert_values(problem.loss.dual, true_gradient(loop) @ X)


@pytest.mark.parametrize("loop", [same_value, same_value_scattered, gauss_seidel])
def test_gradients_on_entry(device, loop):
    Problem().check_tape(ti.kernel(loop), loop, retain_grad=False)


@pytest.mark.parametrize("loop", [time_steps, last_writer, same_value, scatter])
def test_a_reverse_by_hand_keeps_the_order(device, loop):
    problem, kernel = Problem(), ti.kernel(loop)
    problem.run(kernel)
    problem.y.grad.from_numpy(WEIGHTS)
    kernel.grad(problem.x, problem.y, problem.index)
    assert_values(problem.x.grad, true_gradient(loop))


def test_a_reverse_by_hand_never_uses_what_a_later_iteration_overwrote(machine_code):
    problem, kernel = Problem(), ti.kernel(gauss_seidel)
    problem.run(kernel)
    problem.y.grad.from_numpy(WEIGHTS)
    with pytest.raises(pullback.GradientError, match="overwrite"):
        kernel.grad(problem.x, problem.y, problem.index)


def test_indices_are_searched_again_however_they_change(device):
    problem, kernel = Problem(), ti.kernel(scatter)
    clashing = np.where(np.arange(N) == 1, SHUFFLED[0], SHUFFLED)

    @ti.kernel
    def clash():
        problem.index[1] = problem.index[0]

    for change in (clash, lambda: problem.index.__setitem__(1, SHUFFLED[0])):
        problem.index.from_numpy(SHUFFLED)
        problem.check_tape(kernel, scatter, SHUFFLED)
        change()
        problem.check_tape(kernel, scatter, clashing)

    @ti.kernel
    def scatter_by_array(x: Field, y: Field, index: ti.types.ndarray()):
        for i in range(N):
            y[index[i] // COLUMNS, index[i] % COLUMNS] = x[i] ** 2

    problem.index = np.zeros(N, np.int32)
    for index in (SHUFFLED, clashing, SHUFFLED, REPEATED):
        problem.index[:] = index
        problem.check_tape(scatter_by_array, scatter, index)


def test_a_launch_gives_the_same_values_on_a_tape_and_off_it(device):
    counts, total = field_of(np.zeros(N)), field_of(0.0)
    plain, index = ti.field(int, N), integers_of(REPEATED)

    @ti.kernel
    def count(f: Field):
        for i in index:
            f[index[i]] = 2 * f[index[i]] + 1

    expected = 2 ** np.bincount(REPEATED, minlength=N) - 1
    count(counts)
    np.testing.assert_array_equal(counts.to_numpy(), expected)
    with ti.ad.Tape(total):
        count(plain)
        total[None] = counts[0]
    plain.fill(0)
    count(plain)
    np.testing.assert_array_equal(plain.to_numpy(), expected)


def test_a_large_loop_that_races_only_at_its_corners(device):
    side = 130

    def set_boundary(grid: Field):
        for i, j in ti.ndrange(side, side):
            if i in (0, side - 1):
                grid[i, j] += 2 * grid[ti.max(1, i - 1), j]
            elif j in (0, side - 1):
                grid[i, j] += 3 * grid[i, ti.max(1, j - 1)]

    expected = uniform((side, side))
    grid, kernel = field_of(expected), ti.kernel(set_boundary)
    for _ in range(2):
        kernel(grid)
        set_boundary(expected)
    assert_values(grid, expected)


def test_a_depth_buffer_keeps_the_nearest(device):
    x, colour, loss = field_of(X), field_of(np.zeros(3)), field_of(0.0)
    depth, nearest = integers_of(SHUFFLED), integers_of([N] * 3)

    @ti.kernel
    def draw():
        for i in x:
            if depth[i] < ti.atomic_min(nearest[i % 3], depth[i]):
                colour[i % 3] = x[i]
        for k in colour:
            loss[None] += colour[k]

    with ti.ad.Tape(loss):
        draw()
    assert_values(x.grad, [SHUFFLED[i] == SHUFFLED[i % 3 :: 3].min() for i in range(N)] * np.ones(N))


def test_an_argument_that_many_iterations_store_gets_its_gradient_once(device):
    problem = Problem()
    x, y, index = problem.x, problem.y, problem.index

    @ti.kernel
    def stamp(value: float):
        for i in index:
            y[0, index[i] % COLUMNS] = value

    with ti.ad.Tape(problem.loss):
        stamp(x[0] ** 2)
        weigh(y, problem.weights, problem.loss)
    assert_values(x.grad, np.eye(N)[0] * 2 * X[0] * WEIGHTS[0].sum())


def test_one_array_passed_twice(device):
    @ti.kernel
    def shift(source: ti.types.ndarray(), target: ti.types.ndarray()):
        for i in range(1, N):
            target[i] = source[i - 1] + 1

    array = ti.ndarray(ti.f64, N)
    shift(array, array)
    assert_values(array, np.arange(N))


def test_counters_and_flags_are_no_races(device):
    x, kept, loss = field_of(X), field_of(np.zeros(N)), field_of(0.0)
    count, any_kept = integers_of(0), integers_of(0)

    @ti.kernel
    def compact():
        for i in x:
            if x[i] > 1:
                kept[ti.atomic_add(count[None], 1)] = x[i] ** 2
                any_kept[None] = 1
        for k in range(count[None]):
            loss[None] += kept[k]

    with ti.ad.Tape(loss):
        compact()
    assert (count[None], any_kept[None]) == ((X > 1).sum(), 1)
    assert_values(x.grad, np.where(X > 1, 2 * X, 0))


def test_a_race_is_replayed_in_order_from_a_checkpoint(device):
    x, loss = field_of(X), field_of(0.0)

    def smooth(x: Field):
        for i in range(1, N - 1):
            x[i] = (x[i - 1] * x[i + 1]) ** 0.5

    def middle(values):
        for _ in range(60):
            smooth(values)
        return values[N // 2]

    @ti.kernel
    def measure():
        loss[None] = x[N // 2]

    kernel = ti.kernel(smooth)
    with ti.ad.Tape(loss, memory_limit=20_000, retain_grad=False):
        for _ in range(60):
            kernel(x)
        measure()
    assert_values(x.grad, complex_step(middle, X))


@pytest.mark.parametrize(
    ("loop", "index", "races"),
    [
        (scatter, REPEATED, True),
        (scatter, SHUFFLED, False),
        (add_and_read, REPEATED, True),
        (red_black_with_corners, REPEATED, True),
        (red_black, REPEATED, False),
        (same_value, REPEATED, False),
        (same_value_scattered, REPEATED, False),
    ],
)
def test_debug_mode_names_races_and_only_those(device, loop, index, races):
    ti.init(default_fp=ti.f64, debug=True)
    problem, kernel = Problem(), ti.kernel(loop)
    problem.index.from_numpy(index)
    if not races:
        return problem.check_tape(kernel, loop, index)
    with pytest.raises(pullback.DataRace, match=rf"in kernel {loop.__name__}, two iterations .* race for"):
        problem.run(kernel)
    return assert_values(problem.y, START)
