"""Numbers and arrays on their way into and out of a `differentiable` function."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from support import uniform
from torch.testing import assert_close
from torch_cases import QUIET

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = [QUIET, pytest.mark.usefixtures("interpreter"), pytest.mark.filterwarnings("ignore::UserWarning")]

N = 3
Array = ti.types.ndarray()


def leaf():
    return torch.tensor(uniform(N), requires_grad=True)


def gradient(function):
    return torch.autograd.grad(function(x := leaf()).sum(), x)[0]


@ti.kernel
def squares(values: Array) -> ti.f64:
    total = ti.f64(0)
    for i in values:
        total += values[i] ** 2
    return total


@ti.kernel
def multiply(state: ti.template(), factors: Array, scale: ti.f64):
    for i in state:
        state[i] *= factors[i] * scale


@ti.kernel
def fill(out: Array, value: ti.f64):
    for i in out:
        out[i] = value


def ones():
    return torch.ones(N, dtype=torch.float64)


def with_one_entry(state):
    factors = ones()
    factors[1] = float(state[1])
    multiply(state, factors, 1)


def with_what_a_kernel_filled(state):
    factors = torch.zeros(N, dtype=torch.float64)
    fill(factors, math.exp(state[1]))
    multiply(state, factors * 2, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda state: multiply(state, ones(), state.to_torch().norm().item()),
        lambda state: multiply(state, ones(), state.to_torch().tolist()[0]),
        lambda state: multiply(state, ones(), math.exp(state.to_torch()[0])),
        lambda state: multiply(state, torch.tensor(state.to_torch()), 1),
        lambda state: multiply(state, torch.from_numpy(state.to_numpy()), 1),
        lambda state: multiply(state, torch.as_tensor([state[i] for i in range(N)]), 1),
        with_one_entry,
        with_what_a_kernel_filled,
    ],
)
def test_a_stripped_value_cannot_go_back_into_a_kernel(change):
    state = ti.field(ti.f64, N)

    @differentiable
    def function(x):
        state.from_torch(x)
        change(state)
        return state.to_torch()

    with pytest.raises(pullback.GradientError, match="lost its derivative"):
        gradient(function)


def test_logging_an_item_is_free_and_detaching_is_a_cut():
    state, log = ti.field(ti.f64, N), collections.deque()

    @differentiable
    def function(x):
        state.from_torch(x)
        for t in range(2):
            log.append(state.to_torch().sum().item())
            multiply(state, x.detach(), t + 0.5)
            with torch.no_grad():
                weights = x.cos()
            multiply(state, weights, x.detach()[0].item())
        return state.to_torch(), log[-1]

    x = leaf().detach()
    assert_close(gradient(lambda x: function(x)[0]), 0.75 * (x * x.cos() * x[0]) ** 2)


@dataclasses.dataclass(frozen=True)
class Outcome:
    energy: object
    centre: object


def test_a_number_or_a_vector_with_a_derivative_is_returned_as_a_tensor():
    centre = ti.Vector.field(N, ti.f64, ())

    @differentiable
    def function(x):
        centre.from_torch(x)
        return 7, {"outcome": Outcome(squares(x), centre[None])}, np.arange(2.0) * centre[None][0]

    def total(x):
        count, named, ramp = function(x)
        return count * named["outcome"].energy + named["outcome"].centre.prod() + ramp[1]

    assert_close(gradient(total), gradient(lambda x: 7 * x.square().sum() + x.prod() + x[0]))


def test_a_tensor_that_is_made_from_a_stripped_value_is_returned_without_a_gradient():
    state = ti.field(ti.f64, N)

    @differentiable
    def function(x):
        state.from_torch(x)
        return torch.from_numpy(state.to_numpy() * 2), ones(), state.to_torch()

    assert_close(gradient(lambda x: sum(function(x)[1:])), ones())
    with pytest.raises(pullback.GradientError, match="a tensor that a differentiable function returned"):
        gradient(lambda x: sum(function(x)))


def test_a_generator_is_refused():
    @differentiable
    def function(x):
        yield squares(x)

    with pytest.raises(TypeError, match="the body of function would run after"):
        function(leaf())


def test_a_launch_between_two_calls_does_not_hide_that_one_depends_on_the_other():
    state, twin = ti.field(ti.f64, N), ti.field(ti.f64, N)

    @ti.kernel
    def move(reset: ti.template()):
        for i in state:
            twin[i] = 1.0 if ti.static(reset) else 2 * state[i]

    start, finish = differentiable(lambda x: state.from_torch(x) or x * 1), differentiable(lambda: twin.to_torch())
    assert_close(gradient(lambda x: start(x) + (move(False), move(True), finish())[-1]), ones())
    with pytest.raises(pullback.GradientError, match="what twin held on entry, which an earlier call computed"):
        (start(leaf()) + (multiply(state, ones(), 2), move(False), finish())[-1]).sum().backward()


def test_an_element_that_is_set_to_a_tensor_names_the_cure():
    with pytest.raises(TypeError, match="from_torch"):
        ti.field(ti.f64, ())[None] = leaf()[0]


def test_a_field_is_called_what_its_first_copy_calls_it():
    positions = ti.field(ti.f64, N)
    differentiable(lambda x: positions.from_torch(x))(leaf())
    assert repr(positions) == "positions"
