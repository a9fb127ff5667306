"""Values with derivatives that pass through Python, on a tape and in forward mode."""

import copy
import functools
import io
import json
import logging
import math
import numbers

import numpy as np
import pytest
import torch
from support import central_differences, field_of, refused, uniform

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

START = uniform(3, seed=4)


class Model:
    def __init__(self):
        self.x, self.y = field_of(START), ti.field(float, 3, needs_grad=True)
        self.v = ti.Vector.field(2, float, 2, needs_grad=True)
        self.plain, self.loss = field_of(np.full(3, 0.75), needs_grad=False), field_of(0.0)
        self.rate = math.sqrt(2)

    @property
    def half_rate(self):
        return self.rate / 2

    @ti.kernel
    def add(self, scale: float):
        for i in self.x:
            self.loss[None] += ti.sin(scale * self.x[i]) + self.y[i] ** 2

    @ti.kernel
    def add_along(self, direction: ti.types.vector(2, float)):
        self.loss[None] += direction[0] * self.x[0] + direction[1] ** 2 + self.v[0].dot(self.v[1])

    @ti.kernel
    def add_array(self, weights: ti.types.ndarray()):
        for i in self.x:
            self.loss[None] += weights[i] * self.x[i] ** 2

    @ti.kernel
    def add_rate(self):
        self.loss[None] += self.rate

    @ti.kernel
    def export(self, out: ti.types.ndarray()):
        for i in self.x:
            out[i] = 2 * self.x[i]

    @ti.kernel
    def advance(self, dt: float):
        for i in self.x:
            self.x[i] += dt * ti.cos(self.x[i])

    @ti.kernel
    def spread(self):
        for i in self.v:
            self.v[i] = [self.x[i], self.x[i + 1] ** 2]

    @ti.kernel
    def energy(self) -> float:
        total = 0.0
        for i in self.x:
            total += self.x[i] ** 2
        return total

    @ti.kernel
    def moments(self, weight: float) -> tuple[int, ti.types.vector(2, float)]:
        return 3, ti.Vector([weight * self.x[0], self.x[1] * self.x[2]])

    def run(self, program, start=START):
        self.x.from_numpy(start)
        for field in self.y, self.v, self.loss:
            field.fill(0)
        program(self)
        return self.loss[None]

    def on_tape(self, program, **options):
        self.run(lambda _: None)
        with ti.ad.Tape(self.loss, **options):
            program(self)
        return self.x.grad.to_numpy()

    def in_forward_mode(self, program):
        slopes = []
        for seed in np.eye(3):
            self.run(lambda _: None)
            with ti.ad.FwdMode(self.loss, self.x, seed):
                program(self)
            slopes.append(self.loss.dual[None])
        return np.array(slopes)

    def assert_true_gradient(self, program):
        expected = central_differences(lambda start: self.run(program, start), START)
        assert np.abs(expected).max() > 1e-3
        for found in (
            self.on_tape(program),
            self.on_tape(program, retain_grad=False),
            self.on_tape(program, memory_limit=4000),
            self.in_forward_mode(program),
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


def step_from_energy(m):
    for _ in range(20):
        m.advance(0.3 / m.energy())
    m.add(1)


def mean_in_python(m):
    m.add(2)
    m.loss[None] /= 10
    m.loss[None] += m.x[1] ** 2 - 1


def element_outlives_its_value(m):
    old = m.x[0]
    m.advance(0.5)
    m.x[0] = 0.25
    m.advance(old)
    m.add(old * m.x[1])


def input_is_read_and_then_reset(m):
    old = m.x[0]
    m.add(old)
    m.x[0] = 0.25
    m.add(1)


def swap_and_fill(m):
    m.x[0], m.x[2] = m.x[2], 3 * m.x[0]
    m.y.fill(m.x[0] * m.x[1])
    m.add(1)


def vectors(m):
    m.spread()
    m.v[1] = m.v[0].normalized() + m.v[1] * m.x[2]
    m.v[0][1] += ti.math.length(m.v[1])
    m.add_along(m.v[0] - 1)
    m.add_along([m.x[1], 2])


def results_in_a_tuple(m):
    count, pair = m.moments(m.x[2])
    m.add_along(pair / count)
    m.add(pair.max())


def builtins_and_operators(m):
    a, b, c = m.x[0], m.x[1], m.x[2]
    m.add(abs(-a) + min(a, b) * max(b, c) + sum([a, b, c]) / 4 + 2**a + b**c + (5 * a) % b + 7 % c + a // 0.3 + (+c))
    m.add(copy.deepcopy(a) * divmod(9 * a, c)[1])


def taichi_functions(m):
    a, b = m.x[0], m.x[1]
    m.add(ti.sqrt(a) + ti.atan2(a, b) + ti.max(a, 0.1, b) + ti.math.clamp(b, 0, 9) + ti.f64(a) + ti.floor(3 * a))
    m.add(ti.Matrix([[a, 1], [b, 3]]).inverse()[0, 1] + ti.select(a > 0, b, a) + ti.math.mix(a, b, 0.25))


def ufuncs(m):
    a, b = m.x[0], m.x[1]
    m.add(np.sqrt(a) + np.hypot(a, b) + np.log1p(a) * np.float64(2) + np.maximum(a, b) + np.square(b) + np.arctan(a))
    m.add(np.clip(a, 0, 9) + np.clip(b, 2, 3))
    m.spread()
    m.add(np.sum(np.exp(m.v[0]) * np.array([1.0, 2.0])) + np.linalg.norm(np.arange(3.0) * a))
    m.y.from_numpy(np.arange(3.0) * b)
    m.add_along(np.tanh(m.v[1]))
    m.add(1)


def long_sum(m):
    m.add(sum(m.x[k % 3] for k in range(30_000)) / 30_000)


FLOWING = [
    step_from_energy,
    mean_in_python,
    element_outlives_its_value,
    input_is_read_and_then_reset,
    swap_and_fill,
    vectors,
    results_in_a_tuple,
    builtins_and_operators,
    taichi_functions,
    ufuncs,
]


def test_a_number_keeps_its_derivative_through_python(engine):
    model = Model()
    for program in FLOWING:
        model.assert_true_gradient(program)


def test_a_long_calculation_needs_no_deep_stack(machine_code):
    model = Model()
    expected = central_differences(lambda start: model.run(lambda m: m.add(sum(start) / 3), start), START)
    np.testing.assert_allclose(model.on_tape(long_sum), expected, rtol=1e-6)


def test_the_checks_of_gradients_follow_numbers(machine_code):
    model = Model()
    for program in step_from_energy, vectors, mean_in_python:
        model.run(lambda _: None)
        assert ti.ad.gradcheck(lambda program=program: program(model), model.loss, [model.x])
        assert model.on_tape(program, grad_check=[model.x]).any()


def test_explain_follows_numbers(machine_code):
    model = Model()
    with ti.ad.Tape(model.loss) as tape:
        model.v[0] = [2 * model.energy(), 1]
        model.loss[None] = model.moments(model.y[1])[1][0]
    assert tape.explain(model.y).reaches_loss and tape.explain(model.x).reaches_loss
    assert not tape.explain(model.v).reaches_loss
    with ti.ad.Tape(model.loss) as tape:
        model.y[0] = model.energy()
        model.loss[None] = model.v[0][0]
    assert "is written by the host" in tape.explain(model.x)


def test_conjugate_gradients_with_step_sizes_from_python(machine_code):
    n = 6
    matrix = uniform((n, n)) @ uniform((n, n)).T + n * np.eye(n)
    a, b, loss = field_of(matrix, needs_grad=False), field_of(uniform(n, seed=1)), field_of(0.0)
    x, r, p, q = (ti.field(float, n, needs_grad=True) for _ in range(4))

    @ti.kernel
    def dot(u: ti.template(), w: ti.template()) -> float:
        total = 0.0
        for i in u:
            total += u[i] * w[i]
        return total

    @ti.kernel
    def combine(u: ti.template(), s: float, w: ti.template(), t: float):
        for i in u:
            u[i] = s * u[i] + t * w[i]

    @ti.kernel
    def multiply():
        for i in q:
            total = 0.0
            for j in range(n):
                total += a[i, j] * p[j]
            q[i] = total

    with ti.ad.Tape(loss):
        r.copy_from(b)
        p.copy_from(b)
        size = dot(r, r)
        for _ in range(n):
            multiply()
            alpha = size / dot(p, q)
            combine(x, 1, p, alpha)
            combine(r, 1, q, -alpha)
            size, old = dot(r, r), size
            if math.sqrt(size) < 1e-30:
                break
            combine(p, size / old, r, 1)
        loss[None] = x[0]
    np.testing.assert_allclose(b.grad.to_numpy(), np.linalg.inv(matrix)[0], rtol=1e-6)


def test_only_a_value_with_a_derivative_is_tracked(machine_code):
    model = Model()
    with ti.ad.Tape(model.loss):
        model.add(1)
        tracked = model.x[0]
        assert type(model.plain[0]) is float and type(model.x.grad[0]) is float
        assert type(ti.ad.no_grad(model.energy)()) is float and type(ti.ad.constant(tracked)) is float
        assert isinstance(tracked, numbers.Real) and not isinstance(tracked, float)
    assert type(model.x[0]) is float and type(tracked * 2) is float
    assert json.dumps(float(tracked)) == repr(START[0].item())
    np.testing.assert_array_equal(model.on_tape(lambda m: m.add(tracked)), model.on_tape(lambda m: m.add(START[0])))


def test_a_tracked_number_prints_and_compares_as_a_float(machine_code):
    def describe(number):
        texts = repr(number), str(number), f"{number:9.3e}", "%.2f" % number, round(number, 2), round(number)  # noqa: UP031
        return texts, hash(number), int(number), number < 2, 2 < number, number == START[0], math.floor(number)

    model = Model()
    with ti.ad.Tape(model.loss):
        model.add(1)
        found = describe(model.x[0]), str(ti.Vector([model.x[0], 1])), str(np.ones(2) * model.x[0])
    assert found == (describe(model.x[0]), str(ti.Vector([model.x[0], 1])), str(np.ones(2) * model.x[0]))


def test_looking_at_an_input_does_not_change_what_its_gradient_means(machine_code, retain_grad):
    def program(m):
        before = m.x[0]
        m.x[0] = 2.5
        assert before != 2.5
        m.add(1)

    model = Model()
    expected = np.cos([2.5, *START[1:]])
    np.testing.assert_allclose(model.on_tape(program, retain_grad=retain_grad), expected)
    np.testing.assert_allclose(model.in_forward_mode(program), expected)


def test_a_constant_is_a_cut(machine_code):
    def program(m):
        m.add(math.sqrt(ti.ad.constant(m.x[0])))
        m.add_array(ti.ad.constant(m.x) ** 2)
        m.add(ti.ad.constant(math.exp(m.x[1])))
        m.add(int(5 * m.x[2]))

    expected = sum(s * np.cos(s * START) for s in (START[0] ** 0.5, math.exp(START[1]), int(5 * START[2])))
    model = Model()
    for found in model.on_tape(program), model.in_forward_mode(program):
        np.testing.assert_allclose(found, expected + 2 * START**3)


def test_a_constant_in_a_kernel(engine):
    x, loss = field_of(3.0), field_of(0.0)

    @ti.kernel
    def measure():
        loss[None] = x[None] * ti.ad.constant(ti.Vector([x[None], 1.0]))[0]

    with ti.ad.Tape(loss):
        measure()
    assert (loss[None], x.grad[None]) == (9, 3)


def through_math(m):
    root = math.sqrt(m.x[0])
    m.add(root * 2.0)  # here


def through_float_into_an_element(m):
    m.y[0] = float(m.x[0])  # here
    m.add(1)


def through_arithmetic_with_a_tracked_number(m):
    scale = m.x[1] * math.cos(m.x[0])  # here
    m.add(scale)


def _forward(m, scale):
    m.add(scale)  # here


def through_a_helper(m):
    _forward(m, 0.5)
    _forward(m, math.exp(m.energy()))


def through_a_log(m):
    log = []
    log.append(float(m.x[0]))
    m.add_along([1, log[-1]])  # here


def through_numpy(m):
    m.y.from_numpy(np.asarray(m.x.to_numpy()) * 2)  # here
    m.add(1)


def through_a_sum_in_numpy(m):
    m.add(m.x.to_numpy().sum())  # here


BUFFER = np.zeros(3)


def through_a_buffer_that_held_the_same(m):
    BUFFER[:] = m.x.to_numpy()
    m.add_array(BUFFER)  # here


def through_an_array_that_a_kernel_wrote(m):
    m.export(BUFFER)
    m.add_array(BUFFER + 1)  # here


def _load(array, m):
    array[0] = m.x[0]


def through_a_buffer_that_a_helper_fills(m):
    _load(BUFFER, m)
    m.add_array(BUFFER)  # here


def through_a_view_of_a_new_array(m):
    weights = np.zeros(3)
    head = weights[:2]
    np.add(m.x.to_numpy()[:2], 1, head)
    m.add_array(weights)  # here


def through_an_entry_of_a_vector(m):
    direction = ti.Vector([0.0, 0.0])
    direction.y = math.sin(m.x[0])
    m.add(direction.y)  # here


class _Meter:
    @property
    def reading(self):
        return math.exp(self.model.x[0])


METERS = [_Meter()]


def through_a_property(m):
    meter = METERS[0]
    meter.model = m
    m.add(meter.reading)  # here


def through_an_object_in_a_list(m):
    METERS[0].last = float(m.x[0])
    m.add(METERS[0].last)  # here


def through_names_that_are_bound_again(m):
    number, log = m.x[0], []
    log.append(math.sin(number))
    number = log.pop()
    double = 2 * number
    number = 1
    m.add(double)  # here


def through_a_tensor(m):
    weights = torch.ones(3)
    weights = weights * m.x[0]
    m.add_array(weights)  # here


def _put(holder, value):
    holder[0] = value


def through_a_vector_that_a_helper_fills(m):
    direction = ti.Vector([0.25, 0.5])
    direction[1] += 0.5
    _put(direction, float(m.x[0]))
    m.add_along(direction)  # here


def through_a_dict(m):
    table = {"scale": 0.3}
    table.update(scale=float(m.x[0]))
    m.add(table["scale"])  # here


def through_what_a_kernel_captures(m):
    m.rate = math.exp(m.x[0])
    m.add_rate()  # here


@ti.kernel
def _add_fixed(loss: ti.template(), amount: ti.template()):
    loss[None] += amount


def through_a_template(m):
    _add_fixed(m.loss, math.exp(m.x[0]))  # here


def through_a_file(m):
    file = io.BytesIO()
    np.save(file, m.x.to_numpy())
    file.seek(0)
    m.y.from_numpy(np.load(file))  # here
    m.add(1)


def through_an_array_of_numbers(m):
    m.add_array(np.array([m.x[0], m.x[1], 1.0]))  # here


def _root(m):
    return math.sqrt(m.energy())


def through_an_update_of_an_alias(m):
    weights = np.zeros(3)
    for alias in [weights]:
        alias += m.x.to_numpy()
    m.add_array(weights)  # here


def through_an_update_of_another_list(m):
    scales = [0.5]
    alias = scales
    alias += [float(m.x[0])]
    m.add(scales[-1])  # here


def through_a_view_of_a_buffer_that_held_the_same(m):
    tail = BUFFER[1:]
    tail[:] = _root(m)
    m.add_array(BUFFER * 2)  # here


class _Controller:
    def __init__(self):
        self.output = np.zeros(3)

    def sense(self, m):
        self.reading = _root(m)

    def act(self):
        _put(self.output, self.reading)


CONTROLLER = _Controller()


def through_an_attribute_into_a_buffer_that_held_the_same(m):
    CONTROLLER.sense(m)
    CONTROLLER.act()
    m.add_array(CONTROLLER.output)  # here


def through_a_partial(m):
    functools.partial(m.add, _root(m))()  # here


def through_an_iterator(m):
    launches = map(m.add, [_root(m)])
    next(launches)  # here


def through_a_default(m):
    def add(scale=_root(m)):  # noqa: B008
        m.add(scale)  # here

    add()


def through_a_pattern(m):
    scale = 0.5
    match (_root(m),):
        case (scale,):
            pass
    m.add(scale)  # here


def through_a_block_that_is_no_mode(m):
    scale = _root(m)
    with np.errstate(all="raise"):
        scale = scale * 2
        m.add(scale)  # here


def through_the_object_of_a_method(m):
    direction = ti.Vector([_root(m), 1.0])
    m.spread()
    m.add(direction.dot(m.v[0]))  # here


def through_an_update_with_a_tracked_number(m):
    scale = _root(m)
    scale += m.x[0]  # here
    m.add(scale)


def through_what_a_drawing_function_gives_back(m):
    picture = ti.tools.imresize(np.outer(m.x.to_numpy(), np.ones(3)), 3)
    m.add(float(picture.sum()))  # here


def through_a_controller_at_its_set_point(m):
    push = 0.0
    for _ in range(2):
        m.add(push)  # here
        push = (m.x.to_numpy() - START).sum()


def _weights(m):
    weights = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    m.export(weights)
    return weights


def through_the_item_of_a_tensor(m):
    m.add(_weights(m).sum().item())  # here


def through_the_list_of_a_tensor(m):
    m.add(_weights(m).tolist()[1])  # here


def through_math_on_a_tensor(m):
    weights = _weights(m)
    m.add(math.exp(weights[1]))  # here


def through_an_array_that_shares_a_tensors_memory(m):
    weights = torch.zeros(3, dtype=torch.float64)
    m.export(weights.numpy())
    m.add_array(weights * 2)  # here


@ti.kernel
def _fill(out: ti.types.ndarray(), value: float):
    for i in out:
        out[i] = value


def through_a_kernel_into_an_array(m):
    weights = np.zeros(3)
    _fill(weights, _root(m))  # here
    m.add_array(weights * 2)  # here


@pytest.mark.filterwarnings("ignore:.*self.rate", "ignore:Converting a tensor")
@pytest.mark.parametrize("program", [value for name, value in globals().items() if name.startswith("through_")])
def test_a_stripped_value_that_comes_back_is_an_error(interpreter, program):
    model = Model()
    model.run(program)
    for mode in model.on_tape, model.in_forward_mode:
        with refused(pullback.GradientError, "ti.ad.constant"):
            mode(program)
    np.testing.assert_allclose(model.on_tape(lambda m: m.add(1)), np.cos(START), rtol=1e-6)


LOG = []
DT = 1 / 7
ACTIONS = uniform((3, 3), seed=2)
TABLE = uniform((1500, 1)).tolist()


def _remember(value):
    LOG.append(value)


def _advance(m, dt):
    m.advance(dt)


def _mystery(t):
    return math.sin(getattr(t, "real", t)) / 9 / len(__name__.split())


def _schedule(t):
    return DT * math.sqrt(1 + t)


def logs_and_goes_on(m):
    m.time = 0.0
    for t in range(3):
        m.advance(_mystery(0.5))
        _remember((float(m.x[0]), m.x.to_numpy()))
        size = t * DT
        m.advance(size)
        _advance(m, math.cos(t) * 0.1)
        m.advance(DT)
        m.add_rate()
        m.time += m.half_rate
        m.advance(m.time / 9)
        m.advance(_schedule(t))
        m.add_array(ACTIONS[t])
        m.add(ACTIONS[t, 0] * m.x[1])
        m.y.from_numpy(np.linspace(0, t, 3))
        m.add_along(ti.Vector([0, m.plain[0]]))


def only_looks(m):
    history = []
    for t in range(3):
        positions = m.x.to_numpy()
        print(positions.max(), "%f" % m.x[0], float(m.x[1]), m.x, m.v[0])  # noqa: UP031
        logging.debug("%f", m.x[0])
        print(json.dumps({"energy": float(m.energy())}))
        history.append(float(m.energy()))
        if math.isnan(m.x[0]) or np.abs(positions).max() > 100:
            break
        m.advance(_mystery(t))
    m.add(1)


def draws_with_what_it_stripped(m):
    m.add(1)
    m.y.from_numpy(m.x.to_numpy())


def keeps_time_and_frames(m):
    m.time, m.frames = 0.0, []
    trajectory = np.zeros_like(ACTIONS)
    for t in range(3):
        m.advance(m.time)
        m.time += DT
        m.frames.append(m.x.to_numpy())
        trajectory[t] = m.x.to_numpy()
        m.add_array(ACTIONS[t])
        m.add_array(m.x.to_torch().detach() * 0 + 0.5)
        m.advance(TABLE[-1][0] * t)


def draws_a_scaled_picture(m):
    gui = ti.GUI("picture", (2, 2), show_gui=False)
    m.spread()
    gui.set_image(m.v.to_numpy() / m.energy())
    LOG[:] = [np.ones((2, 2)) / m.energy()]
    gui.set_image(LOG[0])
    np.save(file := io.BytesIO(), LOG[0])
    file.seek(0)
    assert np.load(file).dtype == np.linalg.solve(np.eye(2) * m.x[0], np.ones(2)).dtype == np.float64
    m.add(np.sum(m.v[0]) + np.max(m.v[1]))


@pytest.mark.parametrize(
    "program",
    [logs_and_goes_on, only_looks, draws_with_what_it_stripped, keeps_time_and_frames, draws_a_scaled_picture],
)
def test_stripping_is_free_if_nothing_comes_back_to_the_loss(machine_code, program):
    Model().assert_true_gradient(program)


def test_the_error_names_the_argument(machine_code):
    with pytest.raises(pullback.GradientError, match="a plain float for argument scale of kernel add"):
        Model().on_tape(through_math)


def test_code_that_is_too_tangled_to_read_is_refused(machine_code, tmp_path):
    names = [f"n{k}" for k in range(40)]
    lines = [f"{' = '.join(names)} = 0.5", "LOG.append(float(m.x[0]))"]
    lines += [f"{name} = ({' + '.join(names)}) / 50" for name in names]
    text = "def program(m):\n" + "".join(f"    {line}\n" for line in [*lines, "m.add(n0)"])
    (path := tmp_path / "tangled.py").write_text(text)
    exec(compile(text, str(path), "exec"), space := {"LOG": []})
    with pytest.raises(pullback.GradientError, match="lost its derivative"):
        Model().on_tape(space["program"])


def test_a_kernel_cannot_capture_a_tracked_number(machine_code):
    x, loss = field_of(3.0), field_of(0.0)

    @ti.kernel
    def measure():
        loss[None] = scale * x[None]

    with pytest.raises(pullback.Error, match="pass it as an argument"), ti.ad.Tape(loss):
        scale = x[None]
        measure()
    with ti.ad.Tape(loss):
        measure()
    assert x.grad[None] == 3


@ti.kernel
def accumulate(values: ti.types.ndarray(), state: ti.template()):
    for i in values:
        state[None] += values[i] ** 2


@ti.kernel
def product(values: ti.types.ndarray()) -> float:
    return values[0] * values[1]


@ti.kernel
def scale(values: ti.types.ndarray(), out: ti.types.ndarray(), factor: float):
    for i in values:
        out[i] = values[i] * factor


def test_a_number_flows_through_pytorch_beside_a_tensor_with_a_gradient(machine_code):
    model, weights = Model(), torch.ones(3, dtype=torch.float64, requires_grad=True)
    found = model.on_tape(lambda m: m.add_array(weights * m.x[0]))
    np.testing.assert_allclose(found, 2 * START[0] * START + [(START**2).sum(), 0, 0])
    np.testing.assert_allclose(weights.grad, START[0] * START**2)


def test_numbers_flow_inside_a_differentiable_function(engine):
    state = ti.field(float, ())

    @differentiable
    def function(x):
        state[None] = 0
        accumulate(x, state)
        early, result = state[None], product(x * 2)
        accumulate(x.sin(), state)
        state[None] *= result
        out = torch.zeros_like(x)
        scale(x + 1, out, ti.sqrt(early) / result)
        print(float(early), out)
        out[0] = result
        return early * out + torch.add(x, state[None]), early

    x = torch.tensor(START, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    with torch.no_grad():
        assert type(function(x)[1]) is float


def test_a_scratch_field_that_a_call_has_cleared_is_no_state(machine_code):
    state = ti.field(float, ())

    @ti.kernel
    def collect(out: ti.types.ndarray()):
        out[0] = state[None]
        state[None] = 0

    @differentiable
    def function(x):
        out = x.new_zeros(1)
        accumulate(x, state)
        collect(out)
        return out

    x = torch.tensor(START, requires_grad=True)
    (function(x) + function(2 * x)).backward()
    np.testing.assert_allclose(x.grad, 10 * START)


def test_a_stripped_value_cannot_reach_pytorch_inside_a_differentiable_function(machine_code):
    state = ti.field(float, ())

    def through_kernel(x):
        out = torch.zeros_like(x)
        scale(x, out, math.sqrt(state[None]))
        return out

    for finish in (
        through_kernel,
        lambda x: x * math.sqrt(state[None]),
        lambda x: x * torch.from_numpy(state.to_numpy()),
        lambda x: x * torch.tensor([state[None]]),
    ):
        x = torch.tensor(START, requires_grad=True)
        result = differentiable(lambda x, finish=finish: (state.fill(0), accumulate(x, state), finish(x))[-1])(x)
        with pytest.raises(pullback.GradientError, match=r"ti\.ad\.constant"):
            result.sum().backward()


def test_a_constant_does_not_clear_the_value_that_it_is_made_from(machine_code):
    model = Model()
    with pytest.raises(pullback.GradientError, match="lost its derivative"), ti.ad.Tape(model.loss):
        stripped = float(model.x[0]) * 2
        model.add(ti.ad.constant(stripped))
        model.add(stripped)


def test_a_stripped_global_may_be_read_in_another_cell(machine_code, tmp_path):
    x, loss = field_of(3.0), field_of(0.0)
    names = {"ti": ti, "x": x, "loss": loss, "rate": 0.5, "__name__": "__main__"}

    def run_cell(number, text):
        path = tmp_path / f"cell{number}.py"
        path.write_text(text)
        exec(compile(text, str(path), "exec"), names)

    run_cell(1, "@ti.kernel\ndef measure():\n    loss[None] = rate + x[None]\n")
    with pytest.raises(pullback.GradientError, match="rate, which kernel measure captures"):
        run_cell(2, "with ti.ad.Tape(loss):\n    rate = float(x[None]) + 1\n    measure()\n")
