"""What lies beyond a stated limit is refused under a cap on memory and CPU time, and what lies within it works."""

import json
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import import_text, refused, run_python

import pullback.taichi as ti

PRELUDE = f"""
import pullback.taichi as ti

@ti.func
def forever(n):
    return forever(n)

@ti.func
def negate(n):
    return {"- " * 100}negate(n)  # here

@ti.func
def ping(n):
    return pong(n) + 1

@ti.func
def pong(n):
    return ping(n) + 1

@ti.func
def fork(depth: ti.template()):
    if ti.static(depth > 0):
        fork(depth - 1)
        fork(depth - 1)

@ti.func
def nest(n, depth: ti.template()):
    total = 1
    if ti.static(depth > 0):
        for _ in range(n):
            total += nest(n, depth - 1)
    return total

@ti.func
def count_down(n, depth: ti.template()):
    result = 0
    if ti.static(depth > 1):
        if n > 0:
            for _ in ti.static(range(1)):
                result = 1 + ti.max(count_down(n - 1, depth - 1), 0)
    return result
"""

UNROLLED = "unrolls more than 100000 trips and calls"
ENTRIES = "more than 65536 entries"
IN_PYTHON = {
    "ti.field(ti.f32, (2**24, 2**24))": "shape [16777216, 16777216] has more than 2147483647 elements",
    "ti.field(ti.u8, 2**50)": "shape is 1125899906842624 but each entry must be below 2^31",
    "ti.ndarray(ti.f32, (2**16,) * 3)": "has more than 2147483647 elements",
    "ti.root.dense(ti.ij, 2**12).dense(ti.ij, 2**12).place(ti.field(ti.f32))": "has more than 2147483647 elements",
    "ti.Matrix.field(64, 64, ti.f64, 2**30, name='stress')": "bytes for stress, with 1073741824 elements of 4096 x f64",
    "ti.Matrix.field(65, 64, ti.f32, 1)": "4160 components but must have from 1 to 4096",
    "ti.field(ti.f32, (1,) * 9)": "has 9 axes but a field has at most 8",
    "ti.Vector.field(10**9, ti.f32, 1)": ENTRIES,
    "ti.Matrix.identity(ti.f32, 10**5)": ENTRIES,
    "ti.Matrix([[0] * 10**5] * 10**5)": ENTRIES,
}
IN_A_KERNEL = {
    "for i in ti.static(range(10**9)): n + i": UNROLLED,
    "for i in ti.static(range(10**30)): n + i": UNROLLED,
    "for i, j in ti.static(ti.ndrange(10**5, 10**5)): n + i": UNROLLED,
    "v = [n for i in range(10**9)]": UNROLLED,
    "v = [0 for i in range(10**4) for j in range(10**4)]": UNROLLED,
    "fork(100)": UNROLLED,
    "forever(n)": "calls of ti.func nest more than 128 deep",
    "ping(n)": "calls of ti.func nest more than 128 deep",
    "nest(n, 100)": "serial loops nest more than 64 deep",
    "v = ti.Vector.zero(ti.f32, 10**9)": ENTRIES,
    "v = ti.Vector([n] * 10**4); v.outer_product(v)": ENTRIES,
    "m = ti.Matrix([[n] * 200] * 200); m @ m": "more than 1000000 operations",
}

CAPPED = """
import json, resource, sys

@ti.kernel
def double(n: int) -> int:
    return 2 * n

ti.init(cpu_max_num_threads=1)
with open("/proc/self/statm") as sizes:
    in_use = int(sizes.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))

messages = {}
for name, attempt in attempts.items():
    try:
        attempt()
    except ti.TaichiRuntimeError as error:
        messages[name] = str(error)
    assert double(21) == 42
print(json.dumps(messages))
"""


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    program = PRELUDE + "attempts = {}\n"
    for code in IN_PYTHON:
        program += f"attempts[{code!r}] = lambda: {code}\n"
    for code in IN_A_KERNEL:
        program += f"@ti.kernel\ndef kernel(n: int):\n    {code}\nattempts[{code!r}] = lambda k=kernel: k(1)\n"
    folder = tmp_path_factory.mktemp("limits")
    (folder / "capped.py").write_text(program + CAPPED)
    done = run_python("capped.py", folder=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("code", "text"), [*IN_PYTHON.items(), *IN_A_KERNEL.items()])
def test_beyond_a_limit(messages, code, text):
    assert text in messages[code]
    assert len(messages[code].splitlines()) < 40


@pytest.fixture
def kernel_with(tmp_path, interpreter):
    def make(body):
        text = PRELUDE + "@ti.kernel\ndef kernel(n: int) -> int:\n" + textwrap.indent(body, "    ")
        return import_text(tmp_path / "module.py", text).kernel

    return make


@pytest.mark.parametrize(
    ("body", "n", "expected"),
    [
        ("return count_down(n, 128)", 200, 127),
        ("return nest(n, 64)", 1, 65),
        ("return n + ti.static(sum([1 for _ in range(100_000)]))", 1, 100_001),
        ("return ti.Vector([n] * 2**16).sum()", 2, 2**17),
        ("for i, j in ti.static(ti.ndrange(10**9, 0)):\n    n + i\nreturn n", 3, 3),
        ("return " + "1 if n == 1 else " * 500 + "7", 2, 7),
    ],
    ids=["calls", "loops", "trips", "entries", "empty", "expression"],
)
def test_at_a_limit(kernel_with, body, n, expected):
    frames = sys.getrecursionlimit()
    assert kernel_with(("ti.loop_config(serialize=True)\n" if "nest" in body else "") + body)(n) == expected
    assert sys.getrecursionlimit() == frames


def test_deep_calls_of_deep_expressions_are_refused(kernel_with):
    with refused(ti.TaichiSyntaxError, "nests too deeply"):
        kernel_with("return negate(n)")(1)


def test_nesting_that_a_small_stack_has_no_room_for_is_refused(kernel_with):
    kernel = kernel_with("for k in ti.static(range(900)):\n    if n == k:\n        return k * k\nreturn -1")
    usual = threading.stack_size(2**18)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(ti.TaichiSyntaxError, match="stack has no room"):
            pool.submit(kernel, 30).result()
    finally:
        threading.stack_size(usual)
    assert kernel(30) == 900


def test_a_field_of_eight_axes_and_one_of_the_most_components(interpreter):
    x, wide = ti.field(ti.i32, (2,) * 8), ti.Matrix.field(64, 64, ti.i32, ())

    @ti.kernel
    def count() -> int:
        for index in ti.grouped(x):
            x[index] = index.sum()
        wide[None] = ti.Matrix.identity(ti.i32, 64)
        return wide[None].sum()

    assert (count(), x.to_numpy().sum()) == (64, 4 * 2**8)
