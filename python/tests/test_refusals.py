"""What kernels cannot do is refused with the reason and the line."""

import textwrap

import pytest
from support import import_text, refused

import pullback.taichi as ti

pytestmark = pytest.mark.usefixtures("interpreter")

PRELUDE = """
import math
import numpy as np
import pullback.taichi as ti

x = ti.field(ti.f32, 4)
flag = ti.field(ti.i32, ())
unplaced = ti.field(ti.f32)
table, array, log, count = [1, 2], np.ones(2), [], 0

@ti.func
def forever(n):
    return forever(n)  # here

@ti.real_func
def descend(n: int):
    if n > 0:
        descend(n - 1)  # here

@ti.func
def first(v: ti.types.vector(2)):
    return v[0]

Pair = ti.types.struct(left=int, right=float)

@ti.func
def sometimes(n):
    if n > 0:  # here
        return 1

@ti.func
def uneven(n):
    if n > 0:
        return 1, 2
    return 3  # here

@ti.kernel
def other():
    pass

@ti.kernel
def kernel(n: int, a: float) -> int:
"""


@pytest.fixture
def kernel_with(tmp_path):
    return lambda body: (
        import_text(tmp_path / "module.py", PRELUDE + textwrap.indent(body + "\nreturn n", "    ")).kernel
    )


SYNTAX = {
    "del n": "`del` in a kernel",
    "global count": "`global` in a kernel",
    "b = lambda: 1": "`lambda` in a kernel",
    "try:  # here\n    pass\nfinally:\n    pass": "`try` in a kernel",
    "while n > 0:  # here\n    pass\nelse:\n    pass": "`else` after a loop",
    "descend(n)": "does not support run-time recursion in a ti.real_func",
    "for n in x: pass": "n already names a local or an argument",
    "other()": "a kernel cannot call the kernel other",
    "forever(n)": "calls of ti.func nest more than 128 deep",
    "b = sometimes(n)": "some paths return a value, but this one ends without `return`",
    "b = x[1:]": "slices of a field",
    "b = [1]\nif n > 0: b.append(2)  # here": "cannot grow under a run-time branch",
    "b = [1]\nfor i in x: b.append(2)  # here": "cannot grow under a run-time branch",
    "b = [1]\nfor i in ti.static(table):\n    if n > i: break\n    b.append(i)  # here": "cannot grow",
    "b = [1]\nb.pop()  # here": "list.pop in a kernel",
    "if n > 0: log.append(1)": "append is plain Python, so it runs once, when the kernel compiles, whatever the branch",
}
TYPES = {
    "n = 1": "cannot assign to <run-time i32>",
    "table[0] = 1": "only locals and field elements can change",
    "count += 1": "only locals and field elements can change",
    "if a: pass": "a condition is f32 but must be an integer or a comparison",
    "if n > 1: pass\nelif a: pass  # here": "a condition is f32",
    "if ti.Vector([n, n]) > 0: pass": "a vector of 2 is not a condition; use .any() or .all()",
    "if flag: pass": "flag is a whole field; index it",
    "b = 1 if not flag else 2": "flag is a whole field; index it",
    "b = flag == 1": "a whole field cannot be compared",
    "b = a * flag": "flag is a whole field; index it",
    "b = x[a]": "an index of x is f32 but must be an integer",
    "b = x[n, n]": "x has 1 axes but got 2 indices",
    "b = x.grad[n]": "x has no gradient",
    "b = table[n]": "known only when the kernel runs",
    "b = array[n]": "a NumPy array from outside the kernel is a constant",
    "b = dict(zip(table, table)).get(n, 0)": "known only when the kernel runs",
    "b = np.sin(a)": "NumPy's sin cannot take a run-time value",
    "b = n is n": "`is` cannot compare run-time values",
    "b = [n]\nb += [n]  # here": "cannot assign to a list of 1",
    "b = math.sin(a)": "use the ti. function",
    "if ti.static(n > 0): pass": "known only when the kernel runs",
    "for i in table: pass": "wrap it in ti.static to unroll it",
    "for i, j in x: pass": "the loop names 2 indices but runs over 1 axes",
    "for i in x: break": "one iteration cannot end a parallel loop",
    "for i in x: return 1": "one iteration cannot end a parallel loop",
    "for i in ti.static(range(10**9)): pass": "unrolls more than 100000 trips",
    "b = n + 2**31": "2147483648, which does not fit in i32",
    "b = n ** -1": "an integer cannot be raised to the negative power",
    "b = a & 1": "needs integers but got f32",
    "x[0] = ti.Vector([1, 2])": "expected a scalar but got a vector of 2",
    "b = (1 +\n     ti.Vector([1, 2]).dot([1, 2, 3]))  # here": "dot of a vector of 2 and a vector of 3",
    "b = ti.Vector([1, 2]) + ti.Vector([1, 2, 3])": "expected a vector of 2 but got a vector of 3",
    "b, c = 1, 2, 3": "cannot unpack (1, 2, 3) into 2 names",
    "b = uneven(n)": "one alternative is 2 values but the other is a scalar",
    "b = first(a)": "argument v of first: expected a vector of 2 but got a scalar",
    "for i in range(0, n, 0): pass": "the step of a range must not be zero",
    "for i in ti.static(range(0, n, 2)): pass": "cannot be unrolled",
    "b = a(n + 1)": "cannot be called; index with [ ] and multiply with *",
    "b = a.norm()": "a scalar has no attribute 'norm'",
    "b = ti.bit_cast(a, ti.i64)": "bit_cast needs two types with the same number of bits",
    "b = Pair(1, 2) * a": "a struct has no arithmetic",
    "b = Pair()\nb += b  # here": "a struct has no arithmetic",
    "b = Pair()\nb = ti.Struct(left=1)  # here": "expected a struct of left, right but got a struct of left",
    "b = Pair(right=[a, a])": "member right: expected a scalar but got a vector of 2",
    "b = Pair(1, 2, 3)": "has 2 members but got 3 values",
    "b = Pair(1, left=2)": "got two values for left",
    "print(f'{a:d}')": "does not suit values of type (f32)",
    "print(f'{a:{n}}')": "a width or a precision must be known while the kernel compiles",
    "print('%d %d' % n)": "has 2 fields but got 1 values",
    "print('{} {}'.format(n))": "has a field {1} but no value for it",
    "print(x)": "x is a whole field; print its elements",
    "print(n, sep=n)": "sep is <run-time i32> but must be a string",
    "b = ti.field(ti.f32, 3)": "cannot be created inside a kernel",
}
NAMES = {
    "b = missing": "name 'missing' is not defined",
    "if ti.static(True): b = 1\nc = b  # here": "ends with that block, so create it before the block",
    "speed = 1\nb = sped  # here": "name 'sped' is not defined; did you mean speed?",
    "if n > 0: b = 1\nc = b  # here": "a name made inside `if` or `for` ends with that block",
}
OTHERS = {
    "b = ti.Vector([1, 2])[2]": "index 2 is out of range for a vector of 2",
    "b = 1 / 0": "ZeroDivisionError",
    "b = unplaced[0]": "unplaced has no shape yet",
    "b = ti.no_such_thing(a)": "Pullback does not support ti.no_such_thing yet, or there is no such name",
    "b = ti.atomicadd(x[0], a)": "ti has no attribute 'atomicadd'; did you mean atomic_add?",
    "b = ti.math.clmp(a, 0, 1)": "did you mean clamp?",
    "b = ti.Vector([a]).normalize()": "did you mean normalized?",
    "b = ti.Tape": "ti.Tape is from an older Taichi; write ti.ad.Tape",
    "b = Pair()\nb.middle = 1  # here": "the struct has no member 'middle'; it has left, right",
    "ti.static_assert(len(table) == 3, 'three')": "a static assertion failed: three",
}
KINDS = {
    ti.TaichiSyntaxError: SYNTAX,
    ti.TaichiTypeError: TYPES,
    ti.TaichiNameError: NAMES,
    ti.TaichiCompilationError: OTHERS,
}


@pytest.mark.parametrize(
    ("kind", "body", "text"),
    [pytest.param(kind, *case, id=case[0]) for kind, cases in KINDS.items() for case in cases.items()],
)
def test_refusal(kernel_with, kind, body, text):
    kernel = kernel_with(body if "# here" in body else body + "  # here")
    with refused(kind, text):
        kernel(1, 1.0)


def test_a_field_keeps_its_global_name_when_it_is_passed(tmp_path):
    text = PRELUDE.replace("n: int, a: float) -> int", "passed: ti.template())") + "    passed[0.5] = 1  # here"
    module = import_text(tmp_path / "module.py", text)
    with refused(ti.TaichiTypeError, "an index of x is f32"):
        module.kernel(module.x)


def test_a_message_shows_the_calls_and_underlines_the_fault():
    @ti.func
    def inner(长度):
        return 长度 + missing  # noqa: F821

    @ti.kernel
    def outer():
        _ = 1 + inner(2)

    with pytest.raises(ti.TaichiNameError) as caught:
        outer()
    first = inner.__wrapped__.__code__.co_firstlineno
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{__file__}", line {first + 6}, in outer',
        "    _ = 1 + inner(2)",
        "            ^^^^^^^^",
        f'  File "{__file__}", line {first + 2}, in inner',
        "    return 长度 + missing  # noqa: F821",
        "                  ^^^^^^^",
    ]


def test_a_run_time_value_cannot_pass_from_one_kernel_to_another():
    kept = []

    @ti.kernel
    def keep(a: float):
        ti.static(kept.append(a))

    @ti.kernel
    def use(b: float) -> float:
        return kept[0]  # here

    keep(1)
    with refused(ti.TaichiTypeError, "a run-time value of another kernel"):
        use(2)


def test_annotations_are_required():
    @ti.kernel
    def no_type(n):  # here
        pass

    @ti.kernel
    def no_result(n: int):  # here
        return n

    with refused(ti.TaichiTypeError, "argument n of kernel no_type must be annotated"):
        no_type(1)
    with refused(ti.TaichiTypeError, "must both return a value and annotate it"):
        no_result(1)


def test_long_chains_do_not_meet_the_recursion_limit(kernel_with):
    arms = "".join(f"\nelif n == {k}: b = {k * k}" for k in range(1, 600))
    terms, tests = " + ".join(["n"] * 800), " or ".join(f"n == {k}" for k in range(0, 1600, 2))
    kernel = kernel_with(f"b = 0\nif n == 0: pass{arms}\nreturn b + {terms} + ({tests})")
    assert (kernel(599, 0), kernel(600, 0)) == (599**2 + 800 * 599, 800 * 600 + 1)
