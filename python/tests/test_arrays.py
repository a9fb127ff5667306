"""Arrays as kernel arguments."""

import gc
import re
import weakref

import numpy as np
import pytest
from support import assert_values, assert_zero, field_of, refused, uniform

import pullback.taichi as ti

X, Y = uniform(19, 1), uniform(19, 2)
Array = ti.types.ndarray()
vec3 = ti.types.vector(3, float)


def ndarray_of(values):
    array = ti.ndarray(ti.f64, np.shape(values), needs_grad=True)
    array.from_numpy(values)
    return array


@ti.kernel
def multiply(source: Array, target: Array):
    for index in ti.grouped(target):
        target[index] *= source[index]
        target[index] += source[index]


@ti.kernel
def add_squares(source: Array, loss: ti.types.ndarray(needs_grad=True)):
    for i in range(source.shape[0]):
        loss[0] += source[i] ** 2


@pytest.mark.parametrize("dtype", "i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split())
def test_numpy_arrays_are_used_in_place(engine, dtype):
    source, target = np.arange(21, dtype=dtype).reshape(3, 7), np.full((3, 7), 3, dtype)
    multiply(source, target)
    np.testing.assert_array_equal(target, 4 * source)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (2, 3, 1, 5)])
def test_arrays_of_any_shape(engine, shape):
    source, target = np.full(shape, 2.0), np.full(shape, 3.0)
    multiply(source, target)
    np.testing.assert_array_equal(target, np.full(shape, 8.0))


def test_a_slice_is_written_only_inside_itself(engine):
    whole = np.ones(40)
    multiply(X, whole[5:24])
    np.testing.assert_array_equal(whole, np.pad(2 * X, (5, 16), constant_values=1))


def test_elements_of_numpy_arrays_may_be_vectors_and_matrices(engine):
    @ti.func
    def apply(matrices: ti.types.ndarray(ndim=1), i, vector: vec3) -> vec3:
        return matrices[i] @ vector

    @ti.kernel
    def transform(
        matrices: ti.types.ndarray(element_dim=2), points: ti.types.ndarray(dtype=vec3, ndim=1), mask: Array
    ) -> int:
        for i in points:
            points[i] = apply(matrices, i, points[i])
            points[i][i % 3] += 1
            mask[i] = points[i].z > 4
        return points.shape[0] * len(points.shape)

    matrices, points, mask = uniform((19, 3, 3)), uniform((19, 3), 1), np.zeros(19, bool)
    expected = np.einsum("nij,nj->ni", matrices, points) + np.eye(3)[np.arange(19) % 3]
    assert transform(matrices, points, mask) == 19
    np.testing.assert_allclose(points, expected, rtol=1e-14)
    np.testing.assert_array_equal(mask, expected[:, 2] > 4)


def test_gradients_of_ndarrays_that_swap_roles(engine, retain_grad):
    x, y, loss = ndarray_of(X), ndarray_of(Y), ndarray_of([5.0])
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        multiply(x, y)
        multiply(y, x)
        add_squares(x, loss)
    final = (X + 1) * (Y + 1) * X
    assert_values(x, final)
    assert_values(x.grad, 2 * final * (2 * X + 1) * (Y + 1))
    assert_values(y.grad, 2 * final * (X + 1) * X)


def test_two_arguments_that_are_one_ndarray(engine, retain_grad):
    x, y, loss = ndarray_of(X), ndarray_of(Y), ndarray_of([0.0])
    multiply(x, y)
    with ti.ad.Tape(loss, retain_grad=retain_grad):
        multiply(x, x)
        add_squares(x, loss)
    assert_values(x, 2 * X**2)
    assert_values(x.grad, 16 * X**3)
    assert_zero(y.grad)


def test_two_arguments_that_are_one_numpy_array(engine):
    values = X.copy()
    read_only = values[:]
    read_only.flags.writeable = False
    multiply(values, values[:])
    multiply(read_only, values)
    np.testing.assert_allclose(values, 8 * X**4, rtol=1e-14)


def test_python_may_change_a_numpy_array_behind_the_tape(engine):
    x, loss = ndarray_of(X), ndarray_of([0.0])
    factors = Y.copy()
    with ti.ad.Tape(loss):
        multiply(factors, x)
        factors[:] = 2
        multiply(factors, x)
        multiply(Y, factors)
        add_squares(x, loss)
        factors += 1
    assert_values(x.grad, 2 * (2 * (X + 1) * Y + 2) * 2 * Y)
    np.testing.assert_allclose(factors, 3 * Y + 1, rtol=1e-14)


def test_launches_on_one_tape_may_use_arrays_that_overlap(engine):
    x, loss, whole = ndarray_of(X), ndarray_of([0.0]), uniform(21, 3)
    before = whole.copy()
    with ti.ad.Tape(loss):
        multiply(whole[:19], x)
        multiply(Y, whole[2:])
        multiply(whole[:19], x)
        add_squares(x, loss)
    after = np.concatenate([before[:2], (before[2:] + 1) * Y])
    np.testing.assert_allclose(whole, after, rtol=1e-14)
    assert_values(x.grad, 2 * x.to_numpy() * before[:19] * after[:19])


def test_a_finished_tape_keeps_no_array(interpreter):
    x, loss, factors = ndarray_of(X), ndarray_of([0.0]), Y.copy()
    with ti.ad.Tape(loss):
        multiply(factors, x)
        add_squares(x, loss)
    alive = weakref.ref(factors)
    del factors
    gc.collect()
    assert alive() is None


def test_vector_and_matrix_ndarrays_mix_with_fields(engine):
    v = ti.Vector.ndarray(3, float, 19, needs_grad=True)
    m = ti.Matrix.ndarray(2, 3, float, (), needs_grad=True)
    loss, points, matrix = field_of(0.0), uniform((19, 3)), uniform((2, 3), 1)
    v.from_numpy(points)
    m[None] = matrix

    @ti.kernel
    def project(v: ti.types.ndarray(dtype=vec3), m: Array):
        for i in v:
            loss[None] += (m[None] @ v[i]).norm_sqr()

    with ti.ad.Tape(loss):
        project(v, m)
    assert (v.element_shape, m.element_shape) == ((3,), (2, 3))
    assert_values(v.grad, 2 * points @ matrix.T @ matrix)
    assert_values(m.grad, 2 * matrix @ points.T @ points)


def test_a_gradient_may_be_passed_and_used(engine):
    @ti.kernel
    def descend(x: Array):
        for i in x:
            x[i] -= 0.25 * x.grad[i]

    x, loss = ndarray_of(X), ndarray_of([0.0])
    with ti.ad.Tape(loss):
        add_squares(x, loss)
    descend(x)
    multiply(x.grad, x)
    assert_values(x, X**2 + 2 * X)


def test_one_instance_serves_all_arrays_of_a_form_and_keeps_none(interpreter):
    compiled = []

    @ti.kernel
    def copy(source: Array, target: Array):
        ti.static(compiled.append(source.shape))
        for i in source:
            target[i] = source[i]

    for size in (3, 3, 4, 3):
        source, target = np.arange(size), np.zeros(size)
        copy(source, target)
        np.testing.assert_array_equal(target, source)
        alive = weakref.ref(target)
        del target
        gc.collect()
        assert alive() is None
    assert compiled == [(3,), (4,)]


@pytest.mark.parametrize(
    ("annotation", "make", "text"),
    [
        ({}, lambda: [1.0], "is of type list but must be a tensor, a NumPy array or a ti.ndarray"),
        (
            {},
            lambda: ti.field(float, 3),
            "is of type ScalarField but must be a tensor, a NumPy array or a ti.ndarray; annotate",
        ),
        ({}, lambda: np.ones(3, np.complex64), "holds complex64 but must hold"),
        ({}, lambda: np.ones(3, ">f4"), "holds >f4 but must hold native"),
        ({}, lambda: np.ones(6)[::2], "has shape (3,) and strides (16,) but must be contiguous"),
        ({}, lambda: np.ma.ones(3), "is a masked array"),
        ({"dtype": ti.f32}, lambda: np.ones(3), "holds f64 but is annotated to hold f32"),
        ({"ndim": 2}, lambda: np.ones(3), "has shape (3,) but is annotated with ndim=2"),
        ({"element_dim": 2}, lambda: np.ones(3), "has shape (3,) but its last 2 axes must form an element"),
        ({"element_dim": 1}, lambda: ti.ndarray(float, 3), "holds f32 but is annotated with element_dim=1"),
        (
            {"dtype": vec3},
            lambda: np.ones((3, 2), "f4"),
            "holds a vector of 2 in f32 but is annotated to hold a vector",
        ),
        ({"needs_grad": True}, lambda: ti.ndarray(float, 3), "has no gradient but is annotated with needs_grad=True"),
    ],
)
def test_an_array_that_does_not_fit_is_refused(interpreter, annotation, make, text):
    @ti.kernel
    def take(data: ti.types.ndarray(**annotation)):
        pass

    with pytest.raises((TypeError, ValueError), match=re.escape(f"argument data of kernel take {text}")):
        take(make())


def test_fortran_order_is_used_in_place(engine):
    results = []
    for order in "CF":
        first, second = uniform((3, 19, 2)), np.array(uniform((3, 19, 2), 1), order=order)
        multiply(first, second)
        multiply(second, second)
        multiply(second, first)
        results.append([first, second])
    np.testing.assert_array_equal(*results)
    square = np.ones((3, 3))
    with pytest.raises(ValueError, match="overlap in memory"):
        multiply(square.T, square)


def test_arrays_that_partly_overlap_are_refused(interpreter):
    values = np.ones(6)
    for other in (values[1:4], values[2:5], values.view(np.float32)[:3]):
        with pytest.raises(ValueError, match=r"argument source of kernel multiply and argument target .* overlap"):
            multiply(values[:3], other)
    multiply(values[:3], values[3:])
    np.testing.assert_array_equal(values, [1, 1, 1, 2, 2, 2])


def test_a_read_only_array_can_be_read_but_not_written(interpreter):
    @ti.kernel
    def copy(source: Array, target: Array):
        for i in source:
            target[i] = source[i]  # here

    constant, target = np.frombuffer(X.tobytes()), np.zeros(19)
    with refused(ti.TaichiTypeError, "target is a read-only NumPy array"):
        copy(target, constant)
    copy(constant, target)
    np.testing.assert_array_equal(target, X)


def test_an_ndarray_reaches_a_kernel_only_as_an_array_argument(interpreter):
    array = ti.ndarray(float, 3)

    @ti.kernel
    def capture(other: ti.template()):
        array[0] = 1  # here

    with refused(ti.TaichiTypeError, "only as an argument annotated with ti.types.ndarray()"):
        capture(0)
    with pytest.raises(TypeError, match="argument other of kernel capture is an array"):
        capture(array)
