"""A float that passes through its bits keeps its gradient, or the mode raises."""

import math

import pytest
from support import field_of, refused

import pullback
import pullback.taichi as ti

MODES = {"tape": lambda loss, x: ti.ad.Tape(loss), "forward": ti.ad.FwdMode}
pytestmark = pytest.mark.parametrize("mode", MODES)


def slope(mode, run, at=3.0):
    x, loss = field_of(at), field_of(0.0)
    with MODES[mode](loss, x):
        run(x, loss)
    return x.grad[None] if mode == "tape" else loss.dual[None]


def test_what_has_a_true_derivative_gets_it(mode, engine):
    @ti.kernel
    def run(x: ti.template(), loss: ti.template()):
        bits = ti.bit_cast(x[None], ti.i64)
        mantissa, exponent = ti.frexp(x[None])
        power_of_two = ti.bit_cast(bits >> 52 << 52, ti.f64)
        noise = float(bits * 1640531527 >> 40 & 7)
        loss[None] = ti.bit_cast(bits, ti.f64) ** 2 + 10 * mantissa + exponent + power_of_two * x[None] + noise

    assert slope(mode, run) == 6 + 10 / 2 ** math.frexp(3)[1] + 2


def test_arithmetic_on_the_bits_is_refused(mode, engine):
    @ti.kernel
    def halve(x: ti.template(), loss: ti.template()):
        bits = ti.bit_cast(x[None], ti.i64)  # here
        for _ in range(int(x[None])):
            bits -= ti.i64(1) << 52
        loss[None] = ti.bit_cast(bits, ti.f64) + x[None]

    with refused(pullback.GradientError, "made of the bits of another, which kernel halve takes with bit_cast"):
        slope(mode, halve)


def test_so_is_a_way_through_integer_fields_if_it_leads_to_the_loss(mode, engine):
    packed, copy, picture = ti.field(ti.i64, ()), ti.field(ti.i64, ()), field_of(0.0)

    @ti.kernel
    def pack(x: ti.template()):
        packed[None] = ti.bit_cast(x[None], ti.i64)  # here

    @ti.kernel
    def move():
        copy[None] = packed[None]

    @ti.kernel
    def unpack(target: ti.template()):
        target[None] += ti.bit_cast(copy[None], ti.f64)

    @ti.kernel
    def square(x: ti.template(), loss: ti.template()):
        loss[None] += x[None] ** 2 + float(copy[None] & 1)

    def run(x, loss, target):
        pack(x)
        move()
        unpack(target)
        square(x, loss)

    with refused(pullback.GradientError, "which kernel pack takes with bit_cast"):
        slope(mode, lambda x, loss: run(x, loss, loss))
    assert slope(mode, lambda x, loss: run(x, loss, picture)) == 6


def test_the_gradient_can_be_stopped(mode, interpreter):
    @ti.kernel
    def add_negation(x: ti.template(), loss: ti.template()):
        ti.stop_grad(x)
        loss[None] += ti.bit_cast(ti.bit_cast(x[None], ti.i64) ^ (ti.i64(1) << 63), ti.f64)

    @ti.kernel
    def add(x: ti.template(), loss: ti.template()):
        loss[None] += x[None]

    assert slope(mode, lambda x, loss: (add_negation(x, loss), add(x, loss))) == 1
