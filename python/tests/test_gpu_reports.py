"""What kernels tell the host through records: prints, errors and warnings."""

import re

import numpy as np
import pytest
from support import assert_values, assert_zero, field_of, integers_of, on_cpu_and_gpu, refused, uniform

import pullback
import pullback.taichi as ti


def test_lines_come_by_launch_and_then_by_iteration(gpu, capsys):
    @ti.kernel
    def show(launch: int):
        print("launch", launch)
        for i, j in ti.ndrange(20, 15):
            for k in range(j % 3):
                print(i, j, k)

    for launch in range(12):
        show(launch)
    ti.sync()
    lines = "".join(f"{i} {j} {k}\n" for i in range(20) for j in range(15) for k in range(j % 3))
    assert capsys.readouterr().out == "".join(f"launch {launch}\n{lines}" for launch in range(12))


def test_every_type_prints_as_on_the_cpu(capsys):
    def program():
        @ti.kernel
        def show(n: ti.i64, v: float):
            for dtype in ti.static([ti.i8, ti.u8, ti.i16, ti.u16, ti.i32, ti.u32, ti.i64, ti.u64]):
                print(ti.cast(n, dtype), end=" ")
            print(ti.f32(v), v, n < 0, ti.Vector([v, -v]), f"{v:.2e}", v / 0)

        show(-(2**40) - 3, 1 / 3)
        ti.sync()
        return capsys.readouterr().out

    expected, actual = on_cpu_and_gpu(program)
    assert actual == expected and expected.startswith("-3 253 -3 65533 ")


@pytest.mark.parametrize("then_pauses", [False, True])
def test_a_full_buffer_says_how_many_lines_were_lost(gpu, capsys, then_pauses):
    lines = 21_000
    x, loss, trips = field_of(1.0), field_of(0.0), integers_of(500)

    @ti.kernel
    def flood():
        # The host cannot tell how many there will be.
        for i in range(lines // 500):
            for _ in range(trips[None]):
                print(ti.Vector([i] * 100))

    @ti.kernel
    def repeat():
        for _ in range(1):
            v = 1.0
            for _ in range(trips[None]):
                v *= x[None]
            loss[None] += v

    loss.grad[None] = 1
    with pytest.warns(pullback.PullbackWarning, match="lines were lost") as caught:
        flood()
        repeat.grad() if then_pauses else repeat()
        ti.sync()
    lost = int(re.search(r"(\d+) lines", str(caught[0].message))[1])
    assert 0 < lost == lines - capsys.readouterr().out.count("\n")


@pytest.mark.parametrize("memory_limit", [None, 60_000])
def test_retries_and_replays_do_not_print_again(gpu, capsys, memory_limit):
    x, loss, trips = field_of(uniform(3)), field_of(0.0), integers_of([1, 200, 3])

    @ti.kernel
    def advance(step: int):
        for i in x:
            print(step, i)
            for _ in range(trips[i] * (step // 4)):
                x[i] += 1e-3 * ti.sin(x[i])
            loss[None] += x[i]

    with ti.ad.Tape(loss, memory_limit=memory_limit):
        for step in range(16):
            advance(step)
    assert capsys.readouterr().out == "".join(f"{step} {i}\n" for step in range(16) for i in range(3))
    assert x.grad.to_numpy().all()


@pytest.fixture
def checked(gpu):
    """A kernel that leaves its field from iteration `first` on, and the number of its launches that began."""
    ti.init(default_fp=ti.f64, check_out_of_bound=True)
    x, loss, begun = field_of(uniform(1000)), field_of(0.0), integers_of(0)

    @ti.kernel
    def measure(first: int):
        begun[None] += 1
        for i in x:
            loss[None] += x[i + 1000 * (i >= first)] ** 2  # here

    return measure, x, loss, begun


def test_the_earliest_launch_and_the_lowest_iteration_are_reported(checked):
    measure, x, loss, begun = checked
    for first in [1000] * 20 + [617, 5] + [1000] * 20:
        measure(first)
    loss.fill(3)
    fresh = ti.field(int, 5)
    fresh[1] = 4
    with refused(pullback.OutOfRange, "1617"):
        ti.sync()
    assert (begun[None], loss[None], fresh.to_numpy().tolist()) == (21, 3, [0, 4, 0, 0, 0])
    measure(1000)
    assert_values(loss, 3 + np.sum(x.to_numpy() ** 2))


def test_reading_a_field_raises_what_is_pending(checked):
    measure, x, *_ = checked
    for read in (x.to_numpy, lambda: x[0]):
        measure(7)
        with refused(pullback.OutOfRange, "1007"):
            read()


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_tape_that_has_met_an_error_gives_no_gradient(checked, is_caught):
    measure, x, loss, _ = checked
    with pytest.raises(pullback.GradientError if is_caught else pullback.OutOfRange), ti.ad.Tape(loss):
        measure(1000)
        measure(7)
        if is_caught:
            with pytest.raises(pullback.OutOfRange):
                ti.sync()
        measure(1000)
    assert_zero(x.grad)
    with ti.ad.Tape(loss):
        measure(1000)
    assert_values(x.grad, 2 * x.to_numpy())


def test_a_tape_that_is_left_by_an_exception_does_not_fail_the_next(checked):
    measure, x, loss, _ = checked
    with pytest.raises((ZeroDivisionError, pullback.OutOfRange)), ti.ad.Tape(loss):
        measure(7)
        raise ZeroDivisionError
    with ti.ad.Tape(loss):
        measure(1000)
    assert_values(x.grad, 2 * x.to_numpy())


@pytest.mark.parametrize("end", [ti.reset, ti.init])
def test_starting_afresh_shows_what_is_pending(checked, capsys, end):
    measure, *_ = checked

    @ti.kernel
    def show():
        print("pending")

    show()
    measure(3)
    with refused(pullback.OutOfRange, "1003"):
        end()
    assert capsys.readouterr().out == "pending\n"
    ti.init()
    assert ti.field(int, 2)[1] == 0


def test_an_assert_shows_the_values_of_the_lowest_iteration(gpu):
    ti.init(default_fp=ti.f64, debug=True)

    @ti.kernel
    def check(first: int):
        for i in range(700):
            assert i < first, f"{i} {-i / 4} {ti.i64(-i) << 33}"  # here

    with refused(ti.TaichiAssertionError, f"301 -75.25 {-301 << 33}"):
        check(301)
    check(700)


def test_an_address_outside_a_field_touches_nothing_even_without_checks(gpu):
    ti.init(default_fp=ti.f64, check_out_of_bound=False)
    x, y, index = field_of(uniform(4)), field_of(uniform(4, 1)), integers_of([0, 1, 70_000_000, -9])

    @ti.kernel
    def load():
        for i in y:
            y[i] = x[index[i]]

    @ti.kernel
    def store():
        for i in y:
            x[index[i]] = 5

    load()
    store()
    assert_values(y, uniform(4) * [1, 1, 0, 0])
    assert_values(x, [5, 5, *uniform(4)[2:]])


def test_debug_mode_finds_a_race(gpu):
    ti.init(debug=True)
    x = ti.field(int, 8)

    @ti.kernel
    def shift():
        for i in range(7):
            x[i + 1] = x[i] + 1

    with pytest.raises(pullback.DataRace, match="shift"):
        shift()


def test_debug_mode_finds_where_a_gradient_stops_being_finite(gpu):
    ti.init(default_fp=ti.f64, debug=True)
    x, loss = field_of([4.0, 0.0]), field_of(0.0)

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += ti.sqrt(x[i])  # here

    with refused(pullback.GradientError, "inf"), ti.ad.Tape(loss):
        measure()
    x[1] = 1
    with ti.ad.Tape(loss):
        measure()
    assert_values(x.grad, [0.25, 0.5])
