"""Nodes, components as fields of their own, copies between fields, and the options of `ti.init`."""

import copy

import numpy as np
import pytest
from support import assert_values, assert_zero, field_of, uniform

import pullback
import pullback.taichi as ti


def test_components_are_placed_read_and_written_as_fields(engine):
    x, loss = ti.Matrix.field(2, 2, float), field_of(0.0)
    for i, j in np.ndindex(2, 2):
        ti.root.dense(ti.i, 19).place(x.get_scalar_field(i, j), x.grad.get_scalar_field(i, j))
    corner = x.get_scalar_field(1, 0)

    @ti.kernel
    def run(target: ti.template()):
        for i in corner:
            target[i] = corner[i] ** 2
            loss[None] += x[i][0, 1]

    expected = uniform((19, 2, 2))
    x.from_numpy(expected)
    corner.from_numpy(uniform(19, 1))
    corner[3] = 5
    x.get_scalar_field(1, 1).fill(2)
    with ti.ad.Tape(loss):
        run(x.get_scalar_field(0, 1))
    expected[:, 1, 0], expected[3, 1, 0], expected[:, 1, 1] = uniform(19, 1), 5, 2
    expected[:, 0, 1] = expected[:, 1, 0] ** 2
    assert_values(x, expected)
    assert_values(corner.grad, 2 * expected[:, 1, 0])
    assert (corner[3], corner.shape, isinstance(corner, ti.ScalarField)) == (5, (19,), True)


def test_components_must_agree_on_their_shape(interpreter):
    x = ti.Vector.field(3, float)
    ti.root.dense(ti.i, 4).place(x.get_scalar_field(0))
    with pytest.raises(ValueError, match=r"is placed with shape \(5,\) and offset \(0,\), but another with \(4,\)"):
        ti.root.dense(ti.i, 5).place(x.get_scalar_field(1))
    with pytest.raises(ValueError, match="already placed"):
        ti.root.dense(ti.i, 4).place(x.get_scalar_field(0))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        x.get_scalar_field(3)


def test_order_changes_memory_but_not_indices(interpreter):
    x = ti.Vector.field(2, ti.f64, (3, 4), order="ji", layout=ti.Layout.SOA)
    x.from_numpy(uniform((3, 4, 2)))
    assert_values(x, uniform((3, 4, 2)))
    assert x[2, 1].to_list() == list(uniform((3, 4, 2))[2, 1])
    # One step past the end of the inner axis is the start of the next run of it.
    with pytest.warns(pullback.PullbackWarning, match="leaves its axis"):
        assert x[3, 0].to_list() == x[0, 1].to_list()
    for order in ("jj", "ik", "i", 3):
        with pytest.raises(ValueError, match="must have each letter of 'ij' once"):
            ti.field(float, (3, 4), order)


def test_nodes_know_their_parents_and_their_own_fields(interpreter):
    x, y, z = (ti.field(float) for _ in range(3))
    outer = ti.root.dense(ti.i, 2)
    outer.dense(ti.ij, [3]).place(x)
    x.snode.parent().place(y)
    ti.root.place(z)
    outer.lazy_grad()
    assert (y.shape, x.parent(2), x.parent(3), x.parent(4)) == ((6, 3), outer, ti.root, None)
    assert_zero(y.grad)
    with pytest.raises(ValueError, match="has no gradient"):
        z.grad[None]


def test_a_builder_s_fields_are_freed_together(interpreter):
    builder, x, other = ti.FieldsBuilder(), ti.field(float, name="x"), ti.field(float, 2)
    builder.dense(ti.i, 4).place(x)
    builder.lazy_grad()
    tree = builder.finalize()

    @ti.kernel
    def total() -> float:
        return x[1] + x.grad[1] + other[0]

    x[1] = 3
    assert total() == 3
    with pytest.raises(ValueError, match="is finalized"):
        builder.dense(ti.i, 4)
    tree.destroy()
    for use in (total, lambda: x[1]):
        with pytest.raises(RuntimeError, match="x is gone, since its tree was destroyed"):
            use()
    assert other[0] == 0


def test_copy_from_converts_and_carries_gradients(engine):
    values = uniform((5, 2))
    source = ti.Vector.field(2, float, 5, offset=-2, needs_grad=True)
    between, whole = ti.Vector.ndarray(2, float, 5, needs_grad=True), ti.Vector.field(2, int, 5)
    target, loss = ti.Vector.field(2, float, 5, offset=7, needs_grad=True), field_of(0.0)

    @ti.kernel
    def measure():
        for i in target:
            loss[None] += target[i].norm_sqr()

    source.from_numpy(values)
    with ti.ad.Tape(loss):
        between.copy_from(source)
        target.copy_from(between)
        whole.copy_from(target)
        measure()
    assert_values(source.grad, 2 * values)
    assert_values(whole, values.astype(int))
    assert_values(copy.deepcopy(between), values)
    with pytest.raises(ValueError, match=r"has shape \(5, 2\) with elements of shape \(\), but"):
        target.copy_from(field_of(values))


def test_the_gradients_of_ndarrays_are_cleared_like_those_of_fields(interpreter):
    x, field = ti.ndarray(float, (), needs_grad=True), field_of(1.0, ti.f32)
    losses = ti.ndarray(float, 1, needs_grad=True), ti.field(float, 1, needs_grad=True)

    @ti.kernel
    def run(a: ti.types.ndarray(), loss: ti.types.ndarray()):
        loss[0] += a[None] + field[None]
        losses[1][0] += a[None] + field[None]

    for loss, options, expected in [(0, {}, 1), (0, {"clear_gradients": False}, 2), (0, {}, 1), (1, {}, 1)]:
        with ti.ad.Tape(losses[loss], **options):
            run(x, losses[0])
        assert x.grad[None] == field.grad[None] == expected
    ti.ad.clear_all_gradients()
    assert x.grad[None] == 0


def test_variables_stand_in_for_options(monkeypatch):
    monkeypatch.setenv("TI_DEFAULT_FP", "64")
    monkeypatch.setenv("TI_DEBUG", "1")
    monkeypatch.setenv("TI_ARCH", "x64")
    ti.init(arch=ti.cuda, enable_fallback=False, flatten_if=True, timeline=False)
    x = ti.field(float, (2, 2))
    assert x.dtype is ti.f64
    with pytest.raises(ti.TaichiAssertionError):
        x[0, 2]
    ti.init(default_fp=ti.f32, debug=False)
    x = ti.field(float, (2, 2))
    with pytest.warns(pullback.PullbackWarning, match="leaves its axis"):
        assert (x.dtype, x[0, 2]) == (ti.f32, 0)
    for name, text in [("TI_DEFAULT_FP", "16"), ("TI_RANDOM_SEED", "many"), ("TI_ARCH", "abacus")]:
        monkeypatch.setenv(name, text)
        with pytest.raises(pullback.InvalidArgument, match=f"{name} is '?{text}'? but must be"):
            ti.init()
    assert x[0, 0] == 0
    ti.reset()
