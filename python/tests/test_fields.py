"""Declaring fields and using them from Python."""

import copy
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_values, field_of, uniform

import pullback
import pullback.taichi as ti

pytestmark = pytest.mark.usefixtures("interpreter")


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    levels=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=1, max_size=4),
    offset=st.integers(-5, 5),
    n=st.integers(1, 3),
)
def test_kernels_python_and_numpy_agree_on_any_layout(levels, offset, n):
    node = ti.root
    for axis, length in levels:
        node = node.dense(ti.axes(axis), length)
    x = ti.Vector.field(n, ti.i32)
    node.place(x, offset=offset)
    shape = tuple(int(np.prod([size for a, size in levels if a == axis])) for axis in sorted(dict(levels)))
    assert x.shape == shape
    values = np.arange(np.prod(shape) * n).reshape(*shape, n)
    x.from_numpy(values)
    weights = [10**axis for axis in range(len(shape))]

    @ti.kernel
    def add_indices():
        for index in ti.grouped(x):
            x[index] += 100 * index.dot(weights)

    add_indices()
    array = x.to_numpy()
    for index in np.ndindex(shape):
        shifted = tuple(i + offset for i in index)
        assert list(x[shifted]) == list(array[index]) == list(values[index] + 100 * np.dot(shifted, weights))


def test_vector_elements_are_live_views():
    x = ti.Vector.field(3, ti.f32, 2)
    view = x[1]
    x[1] = (1, 2, 3)
    x[1][0] -= 5
    x[1].z = 7
    x[0] = 2 * view
    x[0] += np.ones(3)
    copy.copy(view)[0] = copy.deepcopy(view)[1] = 99
    assert str(view) == "[-4.  2.  7.]"
    assert_values(x, [[-7, 5, 15], [-4, 2, 7]])


def test_copies_convert_types_and_drop_a_single_column():
    x = ti.Matrix.field(2, 1, ti.i16, 3)
    x.from_numpy(np.arange(6).reshape(2, 3).T + 0.9)
    assert x.to_numpy().dtype == np.int16
    assert x.to_numpy(keep_dims=True).shape == (3, 2, 1)
    assert_values(x, [[0, 3], [1, 4], [2, 5]])
    x.fill([8, 9])
    assert_values(x, [[8, 9]] * 3)


def test_types_declare_fields_and_make_values():
    vec3, mat2 = ti.types.vector(3, ti.f64), ti.types.matrix(2, 2, int)
    v, m = ti.field(vec3, 2), mat2.field(shape=())

    @ti.kernel
    def make():
        v[0] = vec3(0.1)
        v[1] = vec3(v[0].xy, 1)
        m[None] = mat2(1.9, 2, 3, 4) @ mat2([[1, 0], [1, 1]])

    make()
    assert isinstance(v, ti.MatrixField)
    assert_values(v, [[0.1, 0.1, 0.1], [0.1, 0.1, 1]], 0)
    assert_values(m, [[3, 2], [7, 4]])


@pytest.mark.parametrize("how", ["needs_grad", "needs_dual", "place_grad", "place_dual", "lazy_grad", "lazy_dual"])
def test_each_way_of_asking_gives_a_gradient_and_a_dual(how):
    x = ti.field(ti.f32, **({how: True} if how.startswith("needs") else {}))
    node = ti.root.dense(ti.i, 2).place(x)
    if how.startswith("place"):
        node.place(getattr(x, how.removeprefix("place_")))
    elif how.startswith("lazy"):
        getattr(ti.root, how)()
    x.grad[0], x.dual[1] = 3, 4
    assert_values(x.grad, [3, 0])
    assert_values(x.dual, [0, 4])


def test_lazy_grad_reaches_only_the_current_group_of_fields():
    earlier = field_of([1.0], needs_grad=False)
    current = ti.field(ti.f32, 1)
    ti.root.lazy_grad()
    later = ti.field(ti.f32, 1)
    current.grad[0] = 2
    assert_values(current.grad, [2])
    for field in (earlier, later):
        with pytest.raises(pullback.Error, match="has no gradient"):
            field.grad[0]


def test_init_ends_fields_but_not_kernels():
    @ti.kernel
    def total(x: ti.template()) -> float:
        return x[0] + x[1]

    old, unplaced = field_of([1.0, 2.0]), ti.field(ti.f32)
    assert total(old) == 3
    ti.init()
    for use in (lambda: old[0], lambda: total(old), lambda: ti.root.place(unplaced)):
        with pytest.raises(pullback.Error, match=r"created before the last ti\.init"):
            use()
    assert total(field_of([3.0, 4.0])) == 7


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (lambda x: x[3, 0], "x"),
        (lambda x: x[-1, 0], "-1"),
        (lambda x: x[0], "2 axes"),
        (lambda x: x[0.5, 0], "the index of x is (0.5, 0) but must be made of integers"),
        (lambda x: x[:, 0], "slices of a field"),
        (lambda x: list(x), "in Python use to_numpy()"),
        (lambda x: x.fill([1, 2]), "expected a scalar but got a vector of 2"),
        (lambda x: x.from_numpy(np.ones((2, 3))), "the array has shape (2, 3) but x needs (3, 2)"),
        (lambda x: x.from_numpy(np.ones((3, 2), complex)), "holds complex128 but must hold real numbers"),
        (lambda x: x.grad.grad, "copy the inner derivative"),
        (lambda x: ti.root.place(x), "x is already placed"),
        (lambda x: ti.root.dense(ti.i, 4).place(x.grad), "placed with shape (4,) but its field has (3, 2)"),
        (lambda x: ti.field(ti.f32).shape, "has no shape yet"),
        (lambda x: ti.field(np.float32, 3), "dtype is <class 'numpy.float32'> but must be a scalar type"),
        (lambda x: ti.field(ti.f32, 2.5), "shape is 2.5 but must be an integer"),
        (lambda x: ti.field(ti.f32, -1), "-1"),
        (lambda x: ti.field(ti.i32, 3, needs_grad=True), "needs_grad is set but dtype is i32"),
        (lambda x: ti.Vector.field(0, ti.f32), "n is 0 but must be an integer of at least 1"),
        (lambda x: ti.types.ndarray(element_dim=3), "element_dim is 3 but must be 0, 1 or 2"),
        (lambda x: ti.init(arch="cpu"), "arch is 'cpu' but must be ti.cpu"),
        (lambda x: ti.init(arch=ti.metal, enable_fallback=False), "there is no back end for metal"),
        (lambda x: ti.init(default_fp=ti.i32), "default_fp is i32 but must be ti.f32 or ti.f64"),
        (lambda x: ti.init(cpu_max_num_threads=0), "cpu_max_num_threads is 0 but must be from 1"),
        (lambda x: ti.init(colour=1), "ti.init has no option 'colour'"),
        (lambda x: ti.Texture(ti.Format.r8, (2, 2)), "Pullback does not support textures (ti.Texture)"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(action, text):
    x = ti.field(ti.f64, (3, 2), name="x", needs_grad=True)
    x.from_numpy(uniform((3, 2)))
    with pytest.raises((pullback.Error, TypeError, ValueError, KeyError, AttributeError), match=re.escape(text)):
        action(x)
    assert_values(x, uniform((3, 2)), 0)
