"""Values that Python has stripped of their derivatives: an error if they reach the loss, and otherwise free."""

import functools
import io
import json
import logging
import math

import numpy as np
import pytest
import torch
from support import field_of, refused, uniform
from test_tracked_numbers import START, Model

import pullback
import pullback.taichi as ti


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
