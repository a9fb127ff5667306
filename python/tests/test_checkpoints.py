import numpy as np
import pytest
from support import assert_values, field_of, run_python, uniform

import pullback.taichi as ti

CELLS = 200
STATE_BYTES = 2 * 8 * CELLS
START, SPEED = uniform(CELLS), uniform(CELLS, seed=1, low=0.1, high=0.4)


class Wave:
    """A ring of cells that is updated in place."""

    def __init__(self):
        self.height, self.velocity, self.speed = field_of(START), field_of(np.zeros(CELLS)), field_of(SPEED)
        self.loss = field_of(0.0)

    @ti.kernel
    def advance(self):
        for i in self.height:
            pull = self.height[(i - 1) % CELLS] + self.height[(i + 1) % CELLS] - 2 * self.height[i]
            self.velocity[i] += self.speed[i] * pull
        for i in self.height:
            self.height[i] = self.height[i] + 0.5 * ti.sin(self.velocity[i])

    @ti.kernel
    def measure(self):
        for i in self.height:
            self.loss[None] += self.height[i] ** 2

    def run(self, steps, **options):
        with ti.ad.Tape(self.loss, **options) as tape:
            for _ in range(steps):
                self.advance()
            self.measure()
        return tape


def wave_by_hand(steps):
    """The final height, and the gradients by speed and by starting height."""

    def pull(values):
        return np.roll(values, 1) + np.roll(values, -1) - 2 * values

    height, velocity, history = START, np.zeros(CELLS), []
    for _ in range(steps):
        velocity = velocity + SPEED * pull(height)
        history.append((height, velocity))
        height = height + 0.5 * np.sin(velocity)
    by_height, by_velocity, by_speed = 2 * height, np.zeros(CELLS), np.zeros(CELLS)
    for earlier, moved in reversed(history):
        by_velocity = by_velocity + 0.5 * np.cos(moved) * by_height
        by_speed = by_speed + by_velocity * pull(earlier)
        by_height = by_height + pull(SPEED * by_velocity)
    return height, by_speed, by_height


@pytest.mark.parametrize("states", [14, 60, 2000], ids=["several_levels", "one_level", "no_replay"])
def test_a_limit_changes_no_gradient_and_is_kept(engine, states):
    wave = Wave()
    tape = wave.run(150, memory_limit=states * STATE_BYTES)
    height, by_speed, by_start = wave_by_hand(150)
    assert_values(wave.height, height)
    assert_values(wave.speed.grad, by_speed, 1e-9)
    assert_values(wave.height.grad, by_start, 1e-9)
    assert 0 < tape.peak_bytes <= states * STATE_BYTES


def test_without_a_limit_memory_grows_with_the_steps(interpreter):
    short, long = (Wave().run(steps).peak_bytes for steps in (20, 200))
    assert short > 20 * 8 * CELLS
    assert 9 * short < long < 11 * short


def test_state_that_is_indexed_by_time_is_not_saved(interpreter):
    path, loss = field_of(np.vstack([START, np.zeros((30, CELLS))])), field_of(0.0)

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(CELLS):
            path[t, i] = ti.sin(path[t - 1, (i + 1) % CELLS])
            loss[None] += path[t, i]

    with ti.ad.Tape(loss, memory_limit=1000) as tape:
        for t in range(1, 31):
            advance(t)
    assert tape.peak_bytes < 1000
    assert np.all(path.grad.to_numpy()[0] != 0)


def test_a_sparse_write_to_a_huge_field_saves_only_what_it_writes(engine):
    table, loss = field_of(np.full(1_000_000, 1.1)), field_of(0.0)
    slot = ti.field(ti.i32, 4)
    slot.from_numpy(np.array([5, 999_999, 70_000, 12]))

    @ti.kernel
    def read():
        for i in slot:
            loss[None] += table[slot[i]] ** 2

    @ti.kernel
    def halve():
        for i in slot:
            table[slot[i]] *= 0.5

    with ti.ad.Tape(loss) as tape:
        for _ in range(10):
            read()
            halve()
    assert table.grad[999_999] == pytest.approx(sum(2 * 1.1 * 0.25**k for k in range(10)))
    assert tape.peak_bytes < 10_000


def test_a_replay_repeats_random_numbers_host_writes_arrays_and_seeds(engine):
    def run(limit):
        ti.init(default_fp=ti.f64, deterministic=True, random_seed=3)
        x, gain, loss = field_of(START), field_of(0.9), field_of(0.0)
        push, trace = np.zeros(4), np.zeros(4)

        @ti.kernel
        def advance(push: ti.types.ndarray(), trace: ti.types.ndarray()):
            for i in x:
                x[i] = ti.sin(gain[None] * x[i] + push[i % 4] + 0.1 * ti.random()) + x[i]
                trace[i % 4] += 1
                loss[None] += x[i] * push[i % 4]
            gain.grad[None] += 1

        with ti.ad.Tape(loss, memory_limit=limit) as tape:
            for step in range(60):
                push[:] = 0.01 * step
                x[step] = 0.5
                advance(push, trace)
        assert np.all(trace == 60 * CELLS // 4)
        assert np.all(push == 0.01 * 59)
        return tape.peak_bytes, x.to_numpy(), np.append(x.grad.to_numpy(), gain.grad[None])

    whole_bytes, *whole = run(None)
    limited_bytes, *limited = run(whole_bytes / 2)
    assert limited_bytes <= whole_bytes / 2
    assert np.count_nonzero(whole[1]) > CELLS // 2
    np.testing.assert_array_equal(limited[0], whole[0])
    np.testing.assert_array_equal(limited[1], whole[1])


@pytest.mark.parametrize("states", [0.5, 8], ids=["while_recording", "while_reversing"])
def test_a_limit_that_cannot_be_met_leaves_the_forward_values(engine, states):
    wave = Wave()
    launches = 0
    with pytest.raises(MemoryError, match="memory_limit"), ti.ad.Tape(wave.loss, memory_limit=states * STATE_BYTES):
        while launches < 100:
            launches += 1
            wave.advance()
        wave.measure()
    assert (launches == 100) == (states == 8)
    assert_values(wave.height, wave_by_hand(launches)[0])

    again = Wave()
    again.run(3)
    assert_values(again.speed.grad, wave_by_hand(3)[1])


@pytest.mark.parametrize("update", ["x[i] = x[i] * y[None] + 1", "x[i] += 1"], ids=["kept_values", "undo_log"])
def test_running_out_of_memory_is_an_exception(tmp_path, update):
    (tmp_path / "script.py").write_text(f"""
import resource
import pullback.taichi as ti
ti.init()
x = ti.field(ti.f32, 2**20, needs_grad=True)
y, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
y[None] = 1

@ti.kernel
def advance():
    for i in x:
        {update}
    for i in x:
        loss[None] += x[i] ** 2

with ti.ad.Tape(loss):
    advance()
x.fill(0)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 200 * 2**20,) * 2)
launches = 0
try:
    with ti.ad.Tape(loss):
        while launches < 1000:
            launches += 1
            advance()
except MemoryError as error:
    print("memory_limit" in str(error), launches < 1000, bool((x.to_numpy() == launches).all()))
with ti.ad.Tape(loss):
    advance()
print(x.grad[7] == 2 * (launches + 1))
""")
    done = run_python("script.py", folder=tmp_path)
    assert done.stdout.split() == ["True"] * 4, done.stderr


@pytest.mark.parametrize(("limit", "kind"), [("256MB", TypeError), (0, ValueError), (float("nan"), ValueError)])
def test_a_bad_limit_is_refused(interpreter, limit, kind):
    with pytest.raises(kind, match=f"memory_limit is {limit!r}"):
        ti.ad.Tape(field_of(0.0), memory_limit=limit)


@pytest.mark.parametrize("pattern", ["window", "index_list", "run_time_bound", "host_fill", "constant_array"])
def test_common_patterns_fit_a_few_dozen_copies_of_their_state(engine, pattern):
    cells, steps = 1500, 240 if pattern == "index_list" else 120
    constant = uniform(cells)
    constant.flags.writeable = False

    def run(limit):
        ti.init(default_fp=ti.f64)
        x, scratch, loss = field_of(uniform(cells + steps)), field_of(np.zeros(cells)), field_of(0.0)

        @ti.kernel
        def advance(t: ti.i32, n: ti.i32, weights: ti.types.ndarray()):
            if ti.static(pattern == "run_time_bound"):
                ti.loop_config(serialize=True)
            for k in range(n):
                if ti.static(pattern == "host_fill"):
                    scratch[k] += x[k]
                    x[k] += 0.01 * ti.sin(scratch[k])
                elif ti.static(pattern == "constant_array"):
                    x[k] += 0.01 * ti.sin(x[k]) * weights[k]
                else:
                    i = k + t if ti.static(pattern == "window") else (k * 31 + t) % cells
                    x[i] += 0.01 * ti.sin(x[i])
            for i in x:
                loss[None] += x[i] ** 2

        with ti.ad.Tape(loss, memory_limit=limit) as tape:
            for t in range(steps):
                scratch.fill(0)
                advance(t, 70 if pattern == "index_list" else cells, constant)
        return tape.peak_bytes, x.grad

    whole_bytes, gradient = run(None)
    expected = gradient.to_numpy()
    limit = 25 * 8 * cells
    limited_bytes, gradient = run(limit)
    assert limited_bytes <= limit < whole_bytes
    assert_values(gradient, expected)


def test_a_loop_that_may_be_long_is_not_taken_to_write_everything(engine):
    x, loss = field_of(np.ones(200_000)), field_of(0.0)

    @ti.kernel
    def splat(start: ti.i32, radius: ti.i32):
        for _ in range(1):
            for a, b in ti.ndrange(radius, radius):
                x[(start + a * 7 + b) * int(x[0])] *= 1.5
        loss[None] += x[start * int(x[0])] ** 2

    with ti.ad.Tape(loss) as tape:
        for step in range(1, 20):
            splat(100 * step, 2)
    assert x.grad[100] == 2 * 1.5**2
    assert tape.peak_bytes < 50_000
