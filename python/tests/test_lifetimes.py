"""A compiled kernel keeps no field, array or object alive."""

import dataclasses
import gc
import resource
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import pullback.taichi as ti
import pullback.torch

MEGABYTES = 128
CELLS = MEGABYTES * 2**20 // 8

pytestmark = pytest.mark.usefixtures("machine_code")


def address_space():
    """In megabytes. The fields here are large and hardly touched, so this shows them and they cost nothing."""
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() / 2**20


def large(**options):
    return ti.field(ti.f64, CELLS, **options)


@ti.kernel
def touch(x: ti.template()):
    x[0] += 1


@ti.kernel
def touch_first(fields: ti.template()):
    fields[0][0] += 1


@ti.kernel
def touch_member(owner: ti.template()):
    owner.x[0] += 1


@ti.kernel
def call(function: ti.template()):
    function()


@ti.kernel
def touch_result(function: ti.template()):
    ti.static(function())[0] += 1


@ti.kernel
def square(x: ti.template(), loss: ti.template()):
    loss[None] += x[0] ** 2


@ti.kernel
def touch_array(x: ti.types.ndarray()):
    x[0] += 1


@ti.data_oriented
class Simulator:
    def __init__(self, start=0):
        self.x, self.start = large(), start

    @ti.kernel
    def step(self) -> float:
        self.x[0] += 1
        return self.x[0] + self.start

    @ti.func
    def bump(self):
        self.x[0] += 1


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


def in_a_cycle():
    simulator = Simulator()
    simulator.itself = simulator
    simulator.step()


def in_a_lambda():
    x = large()
    touch_result(lambda: x)


def in_a_closure():
    x = large()

    @ti.kernel
    def captured():
        x[0] += 1

    captured()
    captured()


def in_a_struct_field():
    @ti.kernel
    def touch_struct(balls: ti.template()):
        balls[0].height += 1

    touch_struct(ti.Struct.field({"height": ti.f64}, shape=CELLS))
    return touch_struct


def as_a_component():
    touch(ti.Vector.field(2, ti.f64, CELLS).get_scalar_field(1))


def on_a_node():
    x, node = ti.field(ti.f64), ti.root.dense(ti.i, CELLS)
    node.place(x)
    touch(x)
    return node


def never_used():
    large()


def as_a_replaced_attribute():
    simulator = Simulator()
    simulator.step()
    simulator.x = None
    return simulator


def on_a_tape():
    x, loss = large(needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    with ti.ad.Tape(loss):
        touch(x)
        square(x, loss)
    return loss


def on_a_tape_that_is_kept():
    x, loss = large(needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    with ti.ad.Tape(loss) as tape:
        touch(x)
        square(x, loss)
        ti.ad.no_grad(touch)(x)
    return tape


def in_forward_mode_and_by_hand():
    x, loss = large(needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    with ti.ad.FwdMode(loss, loss):
        square(x, loss)
    square.grad(x, loss)


def in_a_differentiable_function():
    @pullback.torch.differentiable
    def layer(value):
        x, loss = large(), ti.field(ti.f64, ())
        loss.from_torch(value)
        touch(x)
        square(x, loss)
        return loss.to_torch()

    layer(torch.ones((), dtype=torch.float64, requires_grad=True))


USES = {
    "template": lambda: touch(large()),
    "gradient": lambda: touch(large(needs_grad=True).grad),
    "tuple": lambda: touch_first((large(), 1)),
    "dict": lambda: touch_first({0: large()}),
    "object": lambda: Simulator().step(),
    "namespace": lambda: touch_member(types.SimpleNamespace(x=large())),
    "slots": lambda: touch_member(Slotted(large())),
    "method": lambda: call(Simulator().bump),
    "ndarray": lambda: touch_array(ti.ndarray(ti.f64, CELLS)),
    "numpy": lambda: touch_array(np.zeros(CELLS)),
    "tensor": lambda: touch_array(torch.empty(CELLS, dtype=torch.float64)),
} | {
    use.__name__: use
    for use in [
        in_a_cycle,
        in_a_lambda,
        in_a_closure,
        in_a_struct_field,
        as_a_component,
        on_a_node,
        never_used,
        as_a_replaced_attribute,
        on_a_tape,
        on_a_tape_that_is_kept,
        in_forward_mode_and_by_hand,
        in_a_differentiable_function,
    ]
}


@pytest.mark.parametrize("use", USES)
def test_a_dropped_field_is_freed(use):
    gc.collect()
    before = address_space()
    kept = [USES[use]() for _ in range(3)]
    gc.collect()
    assert address_space() - before < MEGABYTES / 2, kept


def test_an_object_is_freed_without_a_collection():
    gc.disable()
    try:
        simulator = Simulator()
        assert [simulator.step(), simulator.step()] == [1, 2]
        alive, before = weakref.ref(simulator), address_space()
        del simulator
        assert alive() is None
        assert before - address_space() >= MEGABYTES
    finally:
        gc.enable()


def test_a_dropped_kernel_is_freed():
    x = large()

    @ti.kernel
    def captured():
        x[0] += 1

    captured()
    alive = weakref.ref(captured)
    del captured
    assert alive() is None
    assert x[0] == 1


def test_a_new_object_at_an_old_address_gets_its_own_code():
    addresses = set()
    for start in range(12):
        simulator = Simulator(start)
        addresses.add(id(simulator))
        assert [simulator.step(), simulator.step()] == [start + 1, start + 2]
        del simulator
    assert len(addresses) < 12


def test_the_same_inside_a_differentiable_function():
    @ti.kernel
    def add(self: ti.template(), x: ti.types.ndarray()):
        x[None] += self.start

    @pullback.torch.differentiable
    def layer(x):
        for start in range(6):
            add(Simulator(start), x)
        return x

    assert layer(torch.zeros(())) == 15


def test_a_kernel_whose_field_is_gone_takes_the_one_in_its_place():
    simulator = Simulator()
    simulator.step()
    simulator.x = large()
    assert [simulator.step(), simulator.x[0]] == [1, 1]


def test_a_finished_tape_explains_a_chain_through_a_field_that_is_gone():
    x, loss = ti.field(ti.f64, 1, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    between, unused = (ti.field(ti.f64, 1, needs_grad=True) for _ in range(2))
    x[0] = 3
    with ti.ad.Tape(loss) as tape:
        between.copy_from(x)
        square(between, loss)
    del between
    assert "1 of the 1 numbers of its gradient are not zero" in tape.explain(x)
    assert not tape.explain(unused).reaches_loss


def test_a_tape_keeps_the_fields_that_its_backward_pass_needs():
    x, loss = ti.field(ti.f64, 1, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
    x[0] = 3
    with ti.ad.Tape(loss):
        copy = ti.field(ti.f64, 1, needs_grad=True)
        copy.copy_from(x)
        square(copy, loss)
        del copy
        gc.collect()
    assert x.grad[0] == 6
