"""Arguments, results, and what a kernel captures when it compiles."""

import collections
import re

import numpy as np
import pytest
from support import assert_values, field_of, one_warning, refused

import pullback.taichi as ti

pytestmark = pytest.mark.usefixtures("interpreter")


def test_arguments_bind_as_in_python():
    @ti.kernel
    def digits(a: int, /, b: ti.template(), c: ti.u8 = 3, *, d: float = 4) -> int:
        return ((a * 10 + b) * 10 + c) * 10 + d

    assert digits(1, 2) == 1234
    assert digits(np.int64(5), d=8, c=7, b=6) == 5678


def test_numpy_scalars_are_arguments():
    factor = np.array(2.5)

    @ti.kernel
    def choose(first: bool, a: float, b: int) -> float:
        return factor * (a if first else b)

    assert (choose(np.True_, np.float32(2), 0), choose(np.False_, 0, np.uint8(4))) == (5, 10)


def test_vectors_matrices_and_tuples_go_in_and_out():
    vec2, mat2 = ti.types.vector(2, ti.f64), ti.types.matrix(2, 2, ti.i32)

    @ti.kernel
    def apply(m: mat2, shift: float, v: vec2) -> tuple[vec2, mat2, bool]:
        return m @ v + shift, m.transpose(), v.x < v.y

    vector, matrix, less = apply(np.array([[1, 2], [3, 4]]), 1, ti.Vector([0.5, 2]))
    assert (vector.to_list(), matrix.to_list(), less) == ([5.5, 10.5], [[1, 3], [2, 4]], True)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((1.0, [1, 2]), "argument n of kernel scale is 1.0 but must be an integer"),
        ((2**31, [1, 2]), "argument n of kernel scale is 2147483648, which does not fit in i32"),
        ((1, [1, 2, 3]), "argument v of kernel scale: expected a vector of 2 but got a vector of 3"),
        ((1, "12"), "argument v of kernel scale: expected a vector of 2 but got '12'"),
        ((1,), "scale: missing a required argument: 'v'"),
    ],
)
def test_a_bad_argument_is_named_and_the_next_call_works(arguments, text):
    @ti.kernel
    def scale(n: int, v: ti.types.vector(2, float)) -> float:
        return n * v.sum()

    with pytest.raises((TypeError, ValueError), match=re.escape(text)):
        scale(*arguments)
    assert scale(2, [1, 2]) == 6


def test_template_values_are_told_apart_by_type_and_contents():
    @ti.kernel
    def third(value: ti.template()) -> float:
        local = value[0]
        return (local + 1) // 2 * 2 + local / 3 + ti.static(isinstance(value[0], float))

    values, table = [3], {0: 3}
    assert (third(values), third([3.0]), third(table), third(ti.Vector([9]))) == (5, 6, 5, 13)
    values[0] = table[0] = 6
    assert (third(values), third(table)) == (8, 8)


def test_each_object_has_its_own_instance():
    Settings = collections.namedtuple("Settings", "factor")

    @ti.data_oriented
    class Counter:
        def __init__(self, factor):
            self.settings, self.x = Settings(factor), field_of([1.0, 2.0])

        @ti.func
        def scaled(self, value, settings):
            return value * settings.factor

        @ti.kernel
        def step(self, shift: float):
            for i in self.x:
                self.x[i] = self.scaled(self.x[i], self.settings) + shift

        @staticmethod
        @ti.kernel
        def twice(value: int) -> int:
            return 2 * value

    first, second = Counter(2), Counter(10)
    first.step(1)
    second.step(shift=0)
    Counter.step(first, 0)
    assert_values(first.x, [6, 10])
    assert_values(second.x, [10, 20])
    assert first.twice(4) == 8


def test_funcs_copy_their_arguments_unless_templates_and_may_recurse_statically():
    @ti.func
    def bump(copy, reference: ti.template(), depth: ti.template()):
        copy[0] += 1
        reference[0] += copy[0]
        if ti.static(depth > 1):
            bump(copy, reference, depth - 1)

    @ti.kernel
    def run() -> tuple[int, int]:
        a, b = ti.Vector([0]), ti.Vector([0])
        bump(a, b, 30)
        return a[0], b[0]

    assert run() == (0, sum(range(31)))


def test_a_cast_constant_is_rounded_to_its_type():
    @ti.kernel
    def tenths() -> tuple[ti.f64, ti.f64]:
        return ti.f64(ti.f32(0.1)), ti.f64(0.1)

    assert tenths() == (float(np.float32(0.1)), 0.1)


def test_a_vector_of_constants_has_one_type():
    @ti.kernel
    def mixed() -> int:
        v = ti.Vector([True, 2])
        v[0] = 5
        return v[0]

    assert mixed() == 5


def test_a_failed_compile_leaves_nothing_behind():
    x = field_of([1.0, 2.0])
    table = {}

    @ti.func
    def factor():
        return table["factor"]  # here

    @ti.kernel
    def scale():
        for i in x:
            if x[i] > 1:
                ti.loop_config(serialize=True)
                x[i] *= factor()

    with refused(ti.TaichiCompilationError, "KeyError: 'factor'"):
        scale()
    assert x[1] == 2
    table["factor"] = 5
    scale()
    assert_values(x, [1, 10])


def test_a_plain_python_function_draws_a_warning():
    def offsets():
        return [1, 2]

    @ti.kernel
    def total() -> int:
        known = ti.static(offsets())
        return sum(offsets()) + sum(known) + int(np.sqrt(4))  # here

    with one_warning("offsets is plain Python, so it runs once, when the kernel compiles"):
        assert total() == 8


def test_numpy_random_numbers_draw_a_warning():
    generator = np.random.default_rng(0)

    @ti.kernel
    def draw() -> float:
        return generator.random()  # here

    with one_warning("random is plain Python"):
        assert draw() == draw()


def test_storing_a_float_in_an_integer_draws_a_warning():
    @ti.kernel
    def total() -> float:
        sum = 0
        for k in ti.static(range(3)):
            sum += k + 0.5  # here
        return sum

    with one_warning("a value of type f32 is stored as i32, which drops its fraction and its gradient"):
        assert total() == 3


def test_a_captured_element_is_followed_but_refused_if_it_has_a_gradient():
    x = ti.Vector.field(2, float, ())
    x[None] = [1, 2]
    view = x[None]

    @ti.kernel
    def read() -> float:
        return view.sum()  # here

    assert read() == 3
    x[None] = [1, 4]
    with one_warning("view has changed"):
        assert read() == 5
    view = ti.Vector.field(2, float, (), needs_grad=True)[None]
    with refused(ti.TaichiTypeError, "an element that was looked up outside the kernel would be a constant"):
        read()


LIMIT = 7


def test_a_global_behind_a_local_that_has_ended_is_refused():
    @ti.kernel
    def limit(n: int) -> int:
        if n > 0:
            LIMIT = 1
        return LIMIT  # here

    with refused(ti.TaichiNameError, "ended with its block, and this would be the global"):
        limit(1)
