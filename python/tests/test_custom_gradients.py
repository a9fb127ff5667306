"""`grad_replaced`, `grad_for`, `no_grad` and `stop_grad`."""

import numpy as np
import pytest
from support import assert_values, assert_zero, central_differences, complex_step, field_of, refused, uniform

import pullback
import pullback.taichi as ti

N = 11


@pytest.fixture
def squares(interpreter):
    """x, a loss, and a kernel that adds a multiple of x's squares to it."""
    x, loss = field_of(uniform(N)), field_of(0.0)

    @ti.kernel
    def add(scale: ti.f64):
        for i in x:
            loss[None] += scale * x[i] ** 2

    return x, loss, add


def test_the_partner_takes_the_place_of_all_the_launches(squares):
    x, loss, add = squares

    @ti.ad.grad_replaced
    def twice(scale, *, extra):
        add(scale)
        add(scale)
        return "result"

    @ti.ad.grad_for(twice)
    def twice_grad(scale, *, extra):
        add.grad(scale + extra)

    with ti.ad.Tape(loss):
        assert twice(2, extra=5) == "result"
        add(1)
    assert_values(loss, 5 * (uniform(N) ** 2).sum())
    assert_values(x.grad, 16 * uniform(N))
    twice.grad(1, extra=0)
    assert_values(x.grad, 18 * uniform(N))


def test_methods_kernels_and_nesting(squares):
    x, loss, add = squares
    partners = []

    @ti.data_oriented
    class Model:
        @ti.ad.grad_replaced
        @ti.kernel
        def inner(self):
            for i in x:
                loss[None] += x[i]

        @ti.ad.grad_for(inner)
        @ti.kernel
        def inner_grad(self):
            for i in x:
                x.grad[i] += 100 * loss.grad[None]

        @ti.ad.no_grad
        @ti.kernel
        def skipped(this):
            for i in x:
                loss[None] += x[i]

        @ti.ad.grad_replaced
        def outer(self, scale):
            self.inner()
            self.skipped()
            add(scale)

        @ti.ad.grad_for(outer)
        def outer_grad(self, scale):
            partners.append(self)
            self.inner()
            add.grad(scale)

    model = Model()
    with ti.ad.Tape(loss):
        model.inner()
        model.skipped()
        model.outer(3)
    assert partners == [model]
    assert_values(x.grad, 100 + 6 * uniform(N))
    model.inner.grad()
    model.inner.grad(model)
    assert model.skipped.grad() is None
    assert_values(x.grad, 300 + 6 * uniform(N))


def make_particles(steps, count=24, cells=9):
    """Particles that exchange momentum through one grid for all steps, which the gradient works out again."""
    x, v = (ti.field(float, (steps + 1, count), needs_grad=True) for _ in range(2))
    mass, momentum, flow = (ti.field(float, cells, needs_grad=True) for _ in range(3))
    push, loss = ti.field(float, steps, needs_grad=True), field_of(0.0)
    force = ti.field(float, steps, needs_grad=True)
    x.from_numpy(np.tile(uniform(count, low=2, high=5), (steps + 1, 1)))

    @ti.kernel
    def clear():
        for i in mass:
            mass[i], momentum[i] = 0, 0
            mass.grad[i], momentum.grad[i], flow.grad[i] = 0, 0, 0

    @ti.kernel
    def actuate(t: int):
        force[t] = ti.tanh(push[t])

    @ti.kernel
    def to_grid(t: int):
        for p in range(count):
            for k in ti.static(range(2)):
                weight = 1 - ti.abs(x[t, p] - (int(x[t, p]) + k))
                mass[int(x[t, p]) + k] += weight
                momentum[int(x[t, p]) + k] += weight * (v[t, p] + force[t] * ti.sin(x[t, p]))

    @ti.kernel
    def on_grid():
        for i in mass:
            flow[i] = momentum[i] / (mass[i] + 0.1)

    @ti.kernel
    def to_particles(t: int):
        for p in range(count):
            cell = int(x[t, p])
            v[t + 1, p] = flow[cell] + (x[t, p] - cell) * (flow[cell + 1] - flow[cell])
            x[t + 1, p] = x[t, p] + 0.05 * ti.tanh(v[t + 1, p])

    @ti.kernel
    def measure():
        for p in range(count):
            loss[None] += x[steps, p] ** 2

    @ti.ad.grad_replaced
    def advance(t):
        clear()
        actuate(t)
        to_grid(t)
        on_grid()
        to_particles(t)

    @ti.ad.grad_for(advance)
    def advance_grad(t):
        clear()
        to_grid(t)
        on_grid()
        to_particles.grad(t)
        on_grid.grad()
        to_grid.grad(t)
        actuate.grad(t)

    def simulate():
        for t in range(steps):
            advance(t)
        measure()

    return push, loss, simulate, advance, measure


@pytest.mark.parametrize("route", ["tape", "limited tape", "by hand"])
def test_a_grid_that_all_steps_share(engine, retain_grad, route):
    steps = 8
    push, loss, simulate, advance, measure = make_particles(steps)

    def loss_at(values):
        push.from_numpy(values)
        loss[None] = 0
        simulate()
        return loss[None]

    expected = central_differences(loss_at, uniform(steps), step=1e-5)
    final = loss_at(uniform(steps))
    for _ in range(2):
        if route == "by hand":
            ti.ad.clear_all_gradients()
            loss.grad[None] = 1
            measure.grad()
            for t in reversed(range(steps)):
                advance.grad(t)
        else:
            with ti.ad.Tape(loss, retain_grad=retain_grad, memory_limit=None if route == "tape" else 10**5) as tape:
                simulate()
            assert route != "tape" or tape.peak_bytes == 0
        assert_values(push.grad, expected, 1e-6)
        assert loss[None] == pytest.approx(final)


@pytest.mark.parametrize("memory_limit", [None, 4000])
def test_each_reverse_sees_its_own_state_and_the_final_values_return(engine, retain_grad, memory_limit):
    values = uniform(N)
    x, scratch, loss = field_of(values), field_of(np.ones(N), needs_grad=False), field_of(0.0)
    steps = 30

    @ti.kernel
    def plain():
        for i in x:
            x[i] = ti.sin(x[i]) * scratch[i] + 0.5

    @ti.ad.grad_replaced
    @ti.kernel
    def root():
        for i in x:
            x[i] = ti.sqrt(x[i])

    @ti.kernel
    def from_result():
        for i in x:
            scratch[i] = 0.5 / x[i]
        for i in x:
            x.grad[i] = x.grad[i] * scratch[i]
            x[i] = -1

    @ti.ad.grad_for(root)
    def root_grad():
        from_result()
        scratch[0] = 7

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 2

    def model(v):
        for _ in range(steps):
            v = np.sqrt(np.sin(v) + 0.5)
        return v

    with ti.ad.Tape(loss, retain_grad=retain_grad, memory_limit=memory_limit):
        for _ in range(steps):
            plain()
            root()
        measure()
    assert_values(x.grad, complex_step(lambda v: (model(v) ** 2).sum(), values), 1e-9)
    assert_values(x, model(values))
    assert_values(scratch, np.ones(N))


def test_a_partner_sees_what_a_later_kernel_overwrote(engine):
    values = uniform(N)
    x, y, loss = field_of(values), field_of(np.zeros(N)), field_of(0.0)

    @ti.kernel
    def square():
        for i in x:
            y[i] = x[i] ** 2

    @ti.kernel
    def finish():
        for i in x:
            x[i] = 3 * y[i]
        for i in x:
            loss[None] += x[i]

    replaced = ti.ad.grad_replaced(square)
    ti.ad.grad_for(replaced)(square.grad)
    with ti.ad.Tape(loss):
        replaced()
        finish()
    assert_values(x.grad, 6 * values)
    assert_values(x, 3 * values**2)


def test_partners_may_step_the_state_backwards_themselves(engine):
    values = uniform(N)
    x, gain, loss = field_of(values), field_of(1.1), field_of(0.0)

    @ti.ad.grad_replaced
    @ti.kernel
    def grow():
        for i in x:
            x[i] = x[i] * gain[None]

    @ti.ad.grad_for(grow)
    @ti.kernel
    def shrink():
        for i in x:
            x[i] = x[i] / gain[None]
            gain.grad[None] += x.grad[i] * x[i]
            x.grad[i] = x.grad[i] * gain[None]

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 2

    with ti.ad.Tape(loss):
        for _ in range(5):
            grow()
        measure()
    assert_values(gain.grad, 10 * 1.1**9 * (values**2).sum())
    assert_values(x, 1.1**5 * values)


def test_a_gradient_seeded_under_no_grad_needs_no_loss(engine):
    values, weights = uniform(N), uniform(N, 1)
    x, image, loss = field_of(values), field_of(np.zeros(N)), field_of(0.0)

    @ti.kernel
    def render():
        for i in x:
            image[i] = x[i] ** 3

    @ti.kernel
    def seed(given: ti.types.ndarray()):
        for i in image.grad:
            image.grad[i] = given[i]

    for _ in range(2):
        with ti.ad.Tape(loss):
            render()
            ti.ad.no_grad(lambda: seed(weights * image.to_numpy()))()
        assert_values(x.grad, 3 * values**5 * weights)


def test_forward_mode_skips_no_grad_and_differentiates_a_replaced_call(squares):
    x, loss, add = squares
    with ti.ad.FwdMode(loss, x, np.ones(N)):
        ti.ad.no_grad(add)(5)
        ti.ad.grad_replaced(add)(1)
    assert_values(loss.dual, 2 * uniform(N).sum())


def test_gradcheck_names_a_wrong_custom_gradient(squares):
    x, loss, add = squares
    factor = 1

    @ti.ad.grad_replaced
    def doubtful():
        add(1)
        add(1)

    ti.ad.grad_for(doubtful)(lambda: add.grad(factor))

    def compute():
        add(1)
        doubtful()
        add(1)

    with pytest.raises(pullback.GradientError, match="number 2 of 3, doubtful"):
        ti.ad.gradcheck(compute, loss, x)
    factor = 2
    assert ti.ad.gradcheck(compute, loss, x)


def test_gradients_that_follow_a_partner_s_clearing_are_cleared_in_turn(squares):
    x, loss, add = squares
    restart = ti.ad.grad_replaced(lambda: None)

    @ti.ad.grad_for(restart)
    def restart_grad():
        ti.ad.clear_all_gradients()
        loss.grad[None] = 3

    for _ in range(2):
        with ti.ad.Tape(loss):
            add(1)
            restart()
            add(5)
        assert_values(x.grad, 6 * uniform(N))
    ti.ad.clear_all_gradients()
    assert_zero(x.grad)


def test_explain_names_no_grad(squares):
    x, loss, add = squares
    with pytest.warns(pullback.PullbackWarning, match="no gradient to carry"), ti.ad.Tape(loss) as tape:
        ti.ad.no_grad(add)(1)
    assert "kernel add, which runs under no_grad" in tape.explain(x)


def test_mistakes(squares):
    x, loss, add = squares
    for primal in (add, lambda: None, ti.ad.no_grad(add)):
        with pytest.raises(RuntimeError, match="must be marked with"):
            ti.ad.grad_for(primal)(add.grad)
    replaced = ti.ad.grad_replaced(add)
    with pytest.raises(pullback.GradientError, match=r"add is marked .* but has no"), ti.ad.Tape(loss):
        replaced(1)
    ti.ad.grad_for(replaced)(lambda scale: 1 / scale)
    with pytest.raises(RuntimeError, match="add already has a gradient"):
        ti.ad.grad_for(replaced)(add.grad)
    with pytest.raises(ZeroDivisionError), ti.ad.Tape(loss):
        replaced(0)
    with pytest.raises(pullback.GradientError, match="failed part of the way"), ti.ad.Tape(loss):
        with pytest.raises(TypeError):
            replaced("text")
    with ti.ad.Tape(loss):
        add(1)
    assert_values(x.grad, 2 * uniform(N))


@pytest.mark.parametrize("mode", ["tape", "by hand", "forward"])
def test_stop_grad_holds_for_its_whole_block_and_no_further(engine, mode):
    values = uniform(N)
    x, y, loss = field_of(values), field_of(values), field_of(0.0)

    @ti.kernel
    def run():
        for i in x:
            loss[None] += x[i] * y[i]
            ti.stop_grad(x)
            if i >= 0:
                loss[None] += x[i] ** 3
        for i in x:
            loss[None] += x[i] ** 2

    with {"tape": ti.ad.Tape(loss), "forward": ti.ad.FwdMode(loss, x, np.ones(N))}.get(mode, np.errstate()):
        run()
    assert_values(loss, (2 * values**2 + values**3).sum())
    if mode == "forward":
        assert_values(loss.dual, 2 * values.sum())
        return
    if mode == "by hand":
        loss.grad[None] = 1
        run.grad()
    assert_values(x.grad, 2 * values)
    assert_values(y.grad, values)


def test_validation_finds_a_write_after_a_read():
    ti.init(debug=True)
    x, y, loss = ti.field(float, 4, offset=10, needs_grad=True), field_of(2.0, ti.f32), field_of(0.0, ti.f32)

    @ti.kernel
    def read(i: int):
        loss[None] += x[i] * y[None]

    @ti.kernel
    def write(i: int):
        x[i] += 1  # here

    for _ in range(2):
        with ti.ad.Tape(loss, validation=True):
            write(11)
            read(11)
            write(12)
            ti.ad.no_grad(write)(11)
        assert x.grad[11] == 2
    with refused(ti.TaichiAssertionError, "kernel write writes x[11] after this tape has read it"):
        with ti.ad.Tape(loss, validation=True):
            read(11)
            write(11)
    with ti.ad.Tape(loss):
        read(11)
        write(11)
    assert x.grad[11] == 2


def test_validation_without_debug_warns(squares):
    with pytest.warns(pullback.PullbackWarning, match="has debug=True"):
        ti.ad.Tape(squares[1], validation=True)


def test_grad_check_repeats_the_block(engine, capsys):
    values = uniform(N)
    x, unused, y, loss = field_of(values), field_of(values), field_of(values), field_of(0.0)
    weights = np.ones(N)

    @ti.kernel
    def run(w: ti.types.ndarray()):
        print("ran")
        for i in x:
            x[i] = x[i] * w[i] * (1 + 1e-9 * ti.random())
            loss[None] += x[i] ** 2 * y[i]

    with ti.ad.Tape(loss, grad_check=[x, unused]):
        y.fill(1)
        run(weights)
        weights *= 2
        y.from_numpy(weights)
        y[0] = 2
        run(weights)
    assert_values(x.grad, 18 * values, 1e-7)
    assert_values(x, 2 * values, 1e-7)
    assert_zero(unused.grad)
    assert capsys.readouterr().out == "ran\n" * 2
    with pytest.raises(pullback.GradientError, match="finite differences give"), ti.ad.Tape(loss, grad_check=[x]):
        run(weights)
        ti.ad.no_grad(run)(weights)
    with pytest.raises(ValueError, match="in f32 but needs fields in f64"):
        ti.ad.Tape(loss, grad_check=[field_of(values, ti.f32)])
