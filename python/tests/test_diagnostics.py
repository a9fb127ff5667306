"""Answers to "why is my gradient zero, or NaN?": explain, gradcheck and debug mode."""

import linecache
import re

import numpy as np
import pytest
from support import assert_values, field_of, integers_of, refused, uniform

import pullback
import pullback.taichi as ti

pytestmark = pytest.mark.filterwarnings("ignore::pullback.PullbackWarning")

X = uniform(5, low=1.2, high=2.8)


def marks(text):
    """The comment on each line that a message points to."""
    places = re.findall(r'File "(.*)", line (\d+)', str(text))
    return [linecache.getline(file, int(line)).partition("# ")[2].strip() for file, line in places]


@pytest.fixture
def debug():
    ti.init(default_fp=ti.f64, debug=True)
    yield
    ti.reset()


@ti.kernel
def measure(values: ti.template(), loss: ti.template()):
    for i in values:
        loss[None] += values[i] ** 2  # measured


@ti.kernel
def sine(source: ti.template(), target: ti.template()):
    for i in source:
        target[i] = ti.sin(source[i])  # written


@pytest.mark.usefixtures("interpreter")
class TestExplain:
    def test_a_field_that_reaches_the_loss(self):
        x, y, loss = field_of(X), field_of(X), field_of(0.0)
        with ti.ad.Tape(loss) as tape:
            sine(x, y)
            measure(y, loss)
        for field in (x, y):
            answer = tape.explain(field)
            assert answer.reaches_loss
            assert "5 of the 5 numbers of its gradient are not zero" in answer

    def test_a_field_without_a_gradient_on_the_way(self):
        x, y, loss = field_of(X), ti.field(ti.f64, 5, name="middle", needs_grad=False), field_of(0.0)
        with ti.ad.Tape(loss) as tape:
            sine(x, y)
            measure(y, loss)
        answer = tape.explain(x)
        assert not answer.reaches_loss
        assert "kernel sine, at middle, a field without a gradient" in answer
        assert marks(answer) == ["written"]
        assert "middle does not reach the loss: it is a field without a gradient" in tape.explain(y)

    def test_a_cast_to_integer(self):
        x, table, loss = field_of(X), field_of(X), field_of(0.0)

        @ti.kernel
        def look_up():
            offset = x[0] * 0.1
            for i in x:
                scaled = x[i] + offset
                k = int(scaled)  # cast
                loss[None] += table[k]

        with ti.ad.Tape(loss) as tape:
            look_up()
        answer = tape.explain(x)
        assert "x does not reach the loss" in answer
        assert "kernel look_up, at a cast to integer" in answer
        assert marks(answer) == ["cast"]
        assert tape.explain(table).reaches_loss

    @pytest.mark.parametrize("by", ["kernel", "host"])
    def test_an_overwrite(self, by):
        x, y, loss = field_of(X), ti.field(ti.f64, 5, needs_grad=True, name="y"), field_of(0.0)

        @ti.kernel
        def clear():
            for i in y:
                y[i] = 1  # cleared

        with ti.ad.Tape(loss) as tape:
            sine(x, y)
            clear() if by == "kernel" else y.fill(1)
            measure(y, loss)
        answer = tape.explain(x)
        assert not answer.reaches_loss
        assert f"{'kernel clear' if by == 'kernel' else 'the host'} overwrites y" in answer
        assert marks(answer) == (["cleared"] if by == "kernel" else [])

    def test_an_overwrite_of_only_some_elements_ends_nothing(self):
        x, y, loss = field_of(X), field_of(X), field_of(0.0)

        @ti.kernel
        def clear_some():
            for i in y:
                if i > 1:
                    y[i] = 0
            for i in range(2):
                y[2 * i + 2] = 0
            for _ in range(1):
                for i in range(5):
                    y[4 - i] = 0
                    if y[i] < 9:
                        break

        with ti.ad.Tape(loss) as tape:
            sine(x, y)
            clear_some()
            measure(y, loss)
        assert "2 of the 5" in tape.explain(x)

    def test_a_return_value(self):
        x, weight, loss = field_of(X), field_of(2.0), field_of(0.0)

        @ti.kernel
        def total() -> ti.f64:
            result = ti.f64(0)
            for i in x:
                result += x[i]
            return result  # returned

        @ti.kernel
        def weigh(value: ti.f64):
            loss[None] = value * weight[None]

        with ti.ad.Tape(loss) as tape:
            weigh(ti.ad.constant(total()))
        answer = tape.explain(x)
        assert "the return value of kernel total" in answer
        assert marks(answer) == ["returned"]

    def test_a_result_that_is_computed_too_late_and_a_field_that_is_never_read(self):
        x, y, unused, loss = field_of(X), field_of(X), field_of(X), field_of(0.0)
        with ti.ad.Tape(loss) as tape:
            measure(y, loss)
            sine(x, y)
        assert "nothing then carries on to the loss" in tape.explain(x)
        assert marks(tape.explain(x)) == ["written"]
        assert "nothing on the tape reads it" in tape.explain(unused)

    def test_the_wrong_time_step(self):
        x, path, loss = field_of(X), field_of(np.ones((9, 5))), field_of(0.0)

        @ti.kernel
        def advance(t: ti.i32):
            for i in x:
                path[t, i] = path[t - 1, i] * x[i]

        @ti.kernel
        def read(t: ti.i32):
            loss[None] = path[t, 0]

        for t, reaches in ((7, True), (8, False)):
            with ti.ad.Tape(loss) as tape:
                for step in range(1, 8):
                    advance(step)
                read(t)
            assert tape.explain(x).reaches_loss == reaches

    def test_a_chain_that_exists_but_carries_zero_or_nan(self):
        x, y, loss = field_of(X), field_of(np.zeros(5)), field_of(0.0)

        @ti.kernel
        def clamp():
            for i in x:
                loss[None] += ti.max(x[i], 10) + ti.sqrt(y[i])

        with ti.ad.Tape(loss) as tape:
            clamp()
        assert "x reaches the loss. Yet its gradient is zero" in tape.explain(x)
        assert "5 numbers of its gradient are NaN or infinite" in tape.explain(y)

    def test_bad_calls(self):
        loss = field_of(0.0)
        with pytest.raises(pullback.Error, match="recorded nothing yet"):
            ti.ad.Tape(loss).explain(loss)
        with ti.ad.Tape(loss) as tape, pytest.raises(TypeError, match=r"field is 0\.0 but must be a field"):
            tape.explain(loss[None])


class TestGradcheck:
    @pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
    @pytest.mark.parametrize("size", [5, 300])
    def test_a_right_gradient_passes_and_nothing_changes(self, engine, dtype, size):
        start = uniform(size)
        x, loss = field_of(start, dtype), field_of(3.0, dtype)
        x.grad.fill(7)
        before = x.to_numpy()

        @ti.kernel
        def shake():
            for i in x:
                x[i] = ti.sin(x[i] + ti.random()) + x[i]

        def compute():
            shake()
            x[0] = 1
            shake()
            measure(x, loss)

        assert ti.ad.gradcheck(compute, loss)
        np.testing.assert_array_equal(x.to_numpy(), before)
        assert (loss[None], x.grad[1]) == (3, 7)

    @pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
    def test_it_names_the_launch_that_reads_past_a_cut(self, interpreter, dtype):
        x, hidden, loss = field_of(X, dtype), field_of(X, dtype, needs_grad=False), field_of(0.0, dtype)
        x._storage.suggest_name("x")

        @ti.kernel
        def grow():
            for i in x:
                x[i] *= 1.01

        @ti.kernel
        def mix():
            for i in x:  # mix
                x[i] += hidden[i]

        def compute():
            for launch in range(20):
                {5: lambda: sine(x, hidden), 12: mix}.get(launch, grow)()
            measure(x, loss)

        with pytest.raises(
            pullback.GradientError, match=r"by x\[0\], the tape gives .* number 13 of 21, kernel mix"
        ) as e:
            ti.ad.gradcheck(compute, loss, x)
        assert marks(e.value) == ["mix"]
        assert_values(x, X, 1e-7)

    def test_it_finds_a_value_that_is_cut_in_python(self, interpreter):
        x, y, loss = field_of(X), field_of(X), field_of(0.0)

        @ti.kernel
        def scale(factor: ti.f64):
            for i in y:
                y[i] *= factor

        def compute():
            sine(x, y)
            scale(2.0)
            scale(ti.ad.constant(y[0]))
            measure(y, loss)

        with pytest.raises(pullback.GradientError, match="number 3 of 4, kernel scale"):
            ti.ad.gradcheck(compute, loss, [x])

    def test_a_gradient_that_is_wholly_lost_fails(self, interpreter):
        x, hidden, loss = field_of(uniform(100)), ti.field(ti.f64, 100, needs_grad=False), field_of(0.0)
        with pytest.raises(pullback.GradientError, match=r"the tape gives 0 but .* kernel measure"):
            ti.ad.gradcheck(lambda: (sine(x, hidden), measure(hidden, loss)), loss)

    def test_an_exception_in_the_function_leaves_everything_as_it_was(self, interpreter):
        x, loss = field_of(X), field_of(0.0)

        def compute():
            sine(x, x)
            raise KeyError("mine")

        with pytest.raises(KeyError, match="mine"):
            ti.ad.gradcheck(compute, loss)
        assert_values(x, X)
        assert ti.ad.gradcheck(lambda: measure(x, loss), loss)

    def test_it_passes_neither_an_infinite_gradient_nor_an_empty_check(self, interpreter):
        x, loss = field_of([0.0]), field_of(0.0)

        @ti.kernel
        def root():
            loss[None] = ti.sqrt(ti.max(0, x[0]))

        with pytest.raises(pullback.GradientError, match="the tape gives inf"):
            ti.ad.gradcheck(root, loss)
        with pytest.raises(pullback.GradientError, match="nothing was checked"):
            ti.ad.gradcheck(lambda: (x.fill(2), measure(x, loss)), loss)

    def test_it_resets_arrays_and_allows_for_single_precision_on_the_way(self, engine):
        x, narrow, loss, count = field_of(X), field_of(X, ti.f32), field_of(0.0), np.ones(1)

        @ti.kernel
        def scale(count: ti.types.ndarray()):
            count[0] += 1
            for i in x:
                narrow[i] = x[i] * count[0]

        assert ti.ad.gradcheck(lambda: (scale(count), measure(narrow, loss)), loss, x)
        assert count[0] == 1

    def test_bad_arguments_are_named(self, interpreter):
        loss = field_of(0.0)
        with pytest.raises(ValueError, match="no field but the loss has a gradient"):
            ti.ad.gradcheck(lambda: None, loss)
        with pytest.raises(ValueError, match="step is -1 but must be between 0 and 1"):
            ti.ad.gradcheck(lambda: None, loss, step=-1)
        with pytest.raises(TypeError, match="compute is None"):
            ti.ad.gradcheck(None, loss)


@pytest.mark.usefixtures("debug")
class TestDebugMode:
    def test_an_index_outside_its_axis(self):
        grid = field_of(np.ones((3, 4)))

        @ti.kernel
        def poke(j: ti.i32):
            grid[0, j] = 2  # here

        with refused(ti.TaichiAssertionError, "grid[0, 4] is out of range: axis 1 runs from 0 to 3"):
            poke(4)
        poke(3)
        assert grid.to_numpy().sum() == 13

    def test_a_race_names_both_iterations_and_both_lines(self):
        x = field_of(X)

        @ti.kernel
        def smooth():
            for i in range(1, 5):
                left = x[i - 1]  # read
                x[i] = left * 0.5  # write

        with pytest.raises(pullback.DataRace, match=r"(?s)race for x\[1\].*\(1\) writes it.*\(2\) reads it") as caught:
            smooth()
        assert marks(caught.value) == ["write", "read"]

    def test_races_of_other_kinds(self):
        x, total = field_of(X), field_of(0.0)

        @ti.kernel
        def race(kind: ti.template()):
            last = 0.0
            for i in range(5000):
                if ti.static(kind == "stores"):
                    total[None] = i // 4999
                elif ti.static(kind == "update"):
                    total[None] = total[None] + 1
                elif ti.static(kind == "unlike atomics"):
                    total[None] += 1
                    ti.atomic_max(total[None], 2)
                else:
                    last = i
            x[0] = last

        for kind in ("stores", "update", "unlike atomics", "local"):
            with pytest.raises(pullback.DataRace, match="two iterations"):
                race(kind)

    def test_a_race_beside_an_atomic_maximum_on_a_tape(self):
        x, loss = field_of(X), field_of(0.0)

        @ti.kernel
        def shift():
            for i in range(1, 5):
                x[i] = x[i - 1]
                ti.atomic_max(loss[None], x[i])

        with pytest.raises(pullback.DataRace, match=r"race for x\[1\]"), ti.ad.Tape(loss):
            shift()

    def test_what_is_race_free_raises_nothing(self):
        x, flag, peak, loss = field_of(X), integers_of(0), field_of(0.0), field_of(0.0)

        @ti.kernel
        def compute():
            for i in x:
                flag[None] = 1
                x[i] = x[i] * 2
                ti.atomic_max(peak[None], x[i])
                loss[None] += x[i] + ti.select(x[i] > 0, 0, ti.sqrt(x[i] * 0))

        compute()
        with ti.ad.Tape(loss):
            compute()
        assert_values(x.grad, np.full(5, 2))

    def test_the_first_infinity_of_the_backward_pass(self):
        x, y, loss = field_of([1.0, 0.0, 4.0]), field_of(np.zeros(3)), field_of(0.0)

        @ti.kernel
        def root():
            for i in x:
                value = 3 * x[i]
                for _ in range(2):
                    value = ti.sqrt(value)  # here
                y[i] = value + 1

        with refused(pullback.GradientError, "kernel root, an infinity reaches x.grad[1]"), ti.ad.Tape(loss):
            root()
            measure(y, loss)
            y.fill(5)
        assert_values(y, np.full(3, 5))

    def test_a_nan_that_the_forward_pass_made(self):
        x, loss = ti.Vector.field(2, ti.f64, 2, needs_grad=True), field_of(0.0)
        x[0] = [1, 2]

        @ti.kernel
        def align():
            for i in x:
                direction = x[i].normalized()  # here
                loss[None] += direction[0] * direction[1]

        with refused(pullback.GradientError, "a NaN reaches x.grad[1]"), ti.ad.Tape(loss):
            align()
