"""A kernel follows the Python values that it has captured."""

import collections
import dataclasses
import functools
import gc
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import import_text, one_warning

import pullback
import pullback.taichi as ti
from pullback.taichi._base import _state

pytestmark = pytest.mark.usefixtures("interpreter")


@pytest.fixture
def quiet():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has changed|.* is plain Python", pullback.PullbackWarning)
        yield


def compiles(action):
    before = _state.context().compile_seconds
    action()
    return _state.context().compile_seconds != before


def runs_python(kernel):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
    try:
        kernel()
    finally:
        sys.setprofile(None)
    return bool(calls)


def scalar(value=0):
    made = ti.field(float, (), needs_grad=True)
    made[None] = value
    return made


class Slotted:
    __slots__ = ("value",)


class Computed:
    def __init__(self):
        self.half = 1.0

    @property
    def value(self):
        return 2 * self.half

    @property
    def vector(self):
        return ti.Vector([self.half, 2 * self.half])

    @property
    def space(self):
        return ti.ndrange(int(2 * self.half))

    @functools.cached_property
    def cached(self):
        return 2.0

    def method(self):
        return self.value


class Forwarding(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Body:
    mass: float


Space = types.SimpleNamespace
Pair = collections.namedtuple("Pair", ["first", "second"])

# What to set up, an expression that is 2, and a statement that makes it 6.
CHANGES = {
    "global": ("a = 2.0", "a", "a = 6.0"),
    "integer to float": ("a = 2", "a", "a = 6.0"),
    "NumPy scalar": ("a = np.float32(2)", "a", "a = np.float32(6)"),
    "flag": ("a = False", "6 if ti.static(a) else 2", "a = True"),
    "text": ("a = 'low'", "2 if ti.static(a == 'low') else 6", "a = 'high'"),
    "none": ("a = None", "2 if ti.static(a is None) else a[None]", "a = scalar(6)"),
    "field": ("a = b = scalar(2)", "a[None]", "a = scalar(6)"),
    "module": ("a = types.ModuleType('a'); a.b = 2", "a.b", "a.b = 6"),
    "class": ("class A: b = 2", "A.b", "A.b = 6"),
    "base class": ("class A: b = 2\nclass B(A): pass\na = B()", "a.b", "A.b = 6"),
    "shadowed class attribute": ("class A: b = 2\na = A()", "a.b", "a.b = 6"),
    "chain": ("a = Space(b=Space(c=Body(2)))", "a.b.c.mass", "a.b.c.mass = 6"),
    "link of a chain": ("a = Space(b=Space(c=Body(2)))", "a.b.c.mass", "a.b = Space(c=Body(6))"),
    "one of two aliases": ("a = b = Body(1)", "a.mass + b.mass", "b = Body(5)"),
    "slot": ("a = Slotted(); a.value = 2", "a.value", "a.value = 6"),
    "property": ("a = Computed()", "a.value", "a.half = 3"),
    "property's vector": ("a = Computed()", "a.vector[1]", "a.half = 3"),
    "property's new object": ("a = Computed()", "len([0 for _ in ti.static(a.space)])", "a.half = 3"),
    "cached property": ("a = Computed()", "a.cached", "a.cached = 6"),
    "__getattr__": ("a = Forwarding(b=2)", "a.b", "a['b'] = 6"),
    "getattr": ("a = Body(2)", "getattr(a, 'mass')", "a.mass = 6"),
    "hasattr": ("a = Body(2)", "6 if ti.static(hasattr(a, 'size')) else 2", "a.size = 1"),
    "list": ("a = [0, 2]", "a[1]", "a[1] = 6"),
    "last of a list": ("a = [2]", "a[-1]", "a.append(6)"),
    "slice": ("a = [0, 1, 1]", "sum(a[1:])", "a[2] = 5"),
    "length": ("a = [0, 0]", "len(a)", "a *= 3"),
    "list of objects": ("a = [Body(2)]", "sum([b.mass for b in a])", "a[0].mass = 6"),
    "growing list of fields": ("a = [scalar(2)]", "sum([b[None] for b in a])", "a.append(scalar(4))"),
    "tuple": ("a = (0, (2,))", "a[1][0]", "a = (0, (6,))"),
    "named tuple": ("a = Pair(0, 2)", "a.second", "a = Pair(0, 6)"),
    "dict": ("a = {'b': 2}", "a['b']", "a['b'] = 6"),
    "method of a dict": ("a = {}", "a.get('b', 2)", "a['b'] = 6"),
    "dict by field": ("b = scalar(); a = {b: 2}", "a[b]", "a[b] = 6"),
    "set": ("a = set()", "6 if ti.static(1 in a) else 2", "a.add(1)"),
    "deque": ("a = collections.deque([2, 6])", "a[0]", "a.rotate()"),
    "vector": ("a = ti.Vector([0.0, 2.0])", "a.y", "a[1] = 6.0"),
    "matrix": ("a = ti.Matrix([[1, 0], [0, 1]])", "(a @ a).trace()", "a[0, 1] = 1; a[1, 0] = 2"),
    "struct": ("a = ti.Struct(b=ti.Vector([2.0]))", "a.b[0]", "a.b[0] = 6.0"),
    "array element": ("a = np.full((2, 2), 2.0)", "a[1, 0] + 0 * a[0][1]", "a[1, 0] = 6"),
    "array row": ("a = np.full((2, 2), 2.0)", "a[1][0]", "a[1, 0] = 6"),
    "whole array": ("a = np.ones(2)", "ti.Vector(a).sum()", "a *= 3"),
    "method of an array": ("a = np.ones(2)", "a.sum()", "a *= 3"),
    "shape": ("a = np.ones(2)", "a.shape[0]", "a = np.ones(6)"),
    "tensor": ("a = torch.tensor(2.0)", "a.item()", "a *= 3"),
    "tensor_method": ("a = torch.tensor([2.0, 0.0])", "a.norm().item()", "a *= 3"),
    "function of ti": ("a = ti.min", "a(2, 6)", "a = ti.max"),
    "type": ("a = ti.u8", "ti.cast(258, a) % 252", "a = ti.i32"),
    "func": ("@ti.func\ndef a(): return 2\n@ti.func\ndef b(): return 6", "a()", "a = b"),
    "inside a func": ("b = 2\n@ti.func\ndef a(): return b", "a()", "b = 6"),
    "template of a func": ("b = [2]\n@ti.func\ndef a(c: ti.template()): return c[0]", "a(b)", "b[0] = 6"),
    "default of a func": ("b = ti.Vector([2])\n@ti.func\ndef a(c=b): return c.x", "a()", "b[0] = 6"),
    "default template": ("b = Space(d=2)\n@ti.func\ndef a(*, c: ti.template() = b): return c.d", "a()", "b.d = 6"),
    "partial": ("b = [2]\ndef c(d): return d[0]\na = functools.partial(c, b)", "a()", "b[0] = 6"),
    "func method": (
        "class A:\n @ti.func\n def f(self): return 2\n @ti.func\n def g(self): return 6\na = A()",
        "a.f()",
        "A.f = A.g",
    ),
    "static method": ("class A:\n @staticmethod\n @ti.func\n def f(): return b\nb = 2", "A.f()", "b = 6"),
    "func property": (
        "class A:\n @property\n @ti.func\n def b(self): return self.c[None]\na = A(); a.c = kept = scalar(2)",
        "a.b",
        "a.c = scalar(6)",
    ),
    "property that reads a field": (
        "class A:\n @property\n def b(self): return self.c[None]\na = A(); a.c = kept = scalar(2)",
        "a.b",
        "a.c = scalar(6)",
    ),
    "plain function": ("b = 2\ndef c(): return b\ndef a(): return c()", "a()", "b = 6"),
    "plain function's argument": ("b = [Body(2)]\ndef a(c): return sum(d.mass for d in c)", "a(b)", "b[0].mass = 6"),
    "plain function's result": ("b = Space(c=2)\ndef a(): return b", "a().c", "b.c = 6"),
    "plain getattr": ("b = Body(2)\ndef a(name): return getattr(b, name)", "a('mass')", "b.mass = 6"),
    "plain method": ("a = Computed()", "a.method()", "a.half = 3"),
    "callback": ("b = 2\ndef a(c): return b * c", "sum(map(a, [1]))", "b = 6"),
    "iterable": ("class A:\n def __iter__(self): return iter(self.b)\na = A(); a.b = [2]", "sum(a)", "a.b.append(4)"),
}

# The same, but the statement must compile nothing.
IDLE_CHANGES = {
    "equal number": ("a = 2.0", "a", "a = float('2')"),
    "equal NumPy number": ("a = 2.0", "a", "a = np.float64(2)"),
    "not a number": ("a = float('nan')", "2 + 0 * (a < 0)", "a = float('nan')"),
    "equal vector": ("a = b = ti.Vector([1.0, 0.0])", "a.x + b.x", "b = ti.Vector([1.0, 0.0])"),
    "equal object": ("a = Body(2)", "a.mass", "a = Body(2)"),
    "other global": ("a = 2", "a", "globals().update({f'b{k}': k for k in range(99)})"),
    "other attribute": ("a = Space(b=2, frame=0)", "a.b", "a.frame += 1"),
    "other entry": ("a = {'frame': 0, 'b': 2}", "a['b']", "del a['frame']"),
    "other element": ("a = [2, 0]", "a[0]", "a[1] += 1"),
    "contents of an array": ("a = np.ones(2)", "len(a) * a.shape[0] / 2", "a += 1"),
    "counter of a plain function": ("b = []\ndef a(): b.append(0); return 2", "a()", "pass"),
    "global named as an attribute": ("b = Body(2); mass = 0\ndef a(): return b.mass", "a()", "mass = 1"),
}


def program(folder, setup, expression):
    module = import_text(
        folder / "captures.py",
        f"from test_captures import *\n{setup}\n@ti.kernel\ndef kernel() -> float:\n    return {expression}\n",
    )
    assert [module.kernel(), module.kernel()] == [2, 2]
    return module


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen(name, tmp_path, quiet):
    setup, expression, change = CHANGES[name]
    module = program(tmp_path, setup, expression)
    assert not compiles(module.kernel)
    exec(change, vars(module))
    assert module.kernel() == 6
    assert not compiles(module.kernel)


@pytest.mark.parametrize("name", IDLE_CHANGES)
def test_what_was_not_read_or_is_equal_compiles_nothing(name, tmp_path, quiet):
    setup, expression, change = IDLE_CHANGES[name]
    module = program(tmp_path, setup, expression)
    exec(change, vars(module))
    assert not compiles(module.kernel)
    assert module.kernel() == 2


def test_a_number_warns_once_and_its_code_does_not_pile_up():
    step = 0.0

    @ti.kernel
    def read() -> float:
        return step  # here

    @ti.kernel
    def twice() -> float:
        return 2 * step

    assert (read(), twice()) == (0, 0)
    with one_warning("step has changed, so kernel read compiles again, where Taichi would keep the old value"):
        for step in range(1, 40):
            assert (read(), twice()) == (step, 2 * step)
    step = 38
    assert not compiles(read)
    step = 1
    assert compiles(read)


def test_zeros_of_two_signs_differ(quiet):
    zero = 0.0

    @ti.kernel
    def invert(one: float) -> float:
        return one / zero

    assert invert(1) == np.inf
    zero = -0.0
    assert invert(1) == -np.inf


def test_a_deleted_name_is_an_error_and_the_next_call_works(tmp_path):
    module = program(tmp_path, "a = 2", "a")
    del module.a
    with pytest.raises(ti.TaichiNameError, match="'a' is not defined"):
        module.kernel()
    module.a = 2
    assert module.kernel() == 2


@ti.data_oriented
class Ring:
    def __init__(self, count):
        self.frames = [scalar(0.5) for _ in range(count)]
        self.loss = scalar()
        self.turn(0)

    def turn(self, step):
        self.old, self.new = (self.frames[(step + k) % len(self.frames)] for k in range(2))

    @ti.func
    def grown(self):
        return self.old[None] + ti.sin(self.old[None])

    @ti.kernel
    def step(self):
        self.new[None] = self.grown()

    @ti.kernel
    def measure(self):
        self.loss[None] = self.old[None]

    def run(self, steps):
        for step in range(steps):
            self.turn(step)
            self.step()
        self.turn(steps)
        self.measure()


def grown_in_torch(steps):
    value = start = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    for _ in range(steps):
        value = value + value.sin()
    return value.item(), torch.autograd.grad(value, start)[0].item()


@pytest.mark.parametrize("count", [2, 3, 20])
def test_swapped_fields_compile_once_each_and_launch_without_python(count):
    ring = Ring(count)
    ring.run(count)
    assert not compiles(lambda: ring.run(3 * count))
    for step in (1, 0, count - 1):
        ring.turn(step)
        assert not runs_python(ring.step)


def test_swaps_in_every_mode(engine):
    ring = Ring(2)
    start = ring.frames[0]
    with ti.ad.Tape(ring.loss):
        ring.run(3)
    np.testing.assert_allclose((ring.loss[None], start.grad[None]), grown_in_torch(3), rtol=1e-6)
    start[None] = 0.5
    with ti.ad.FwdMode(ring.loss, start):
        ring.run(3)
    np.testing.assert_allclose(ring.loss.dual[None], grown_in_torch(3)[1], rtol=1e-6)


def test_a_reverse_by_hand_follows_the_swaps():
    ring = Ring(3)
    ring.run(2)
    ring.loss.grad[None] = 1
    ring.measure.grad()
    for step in (1, 0):
        ring.turn(step)
        ring.step.grad()
    np.testing.assert_allclose(ring.frames[0].grad[None], grown_in_torch(2)[1], rtol=1e-5)


class ReplacedRing(Ring):
    @ti.ad.grad_replaced
    def advance(self, step, turns):
        self.step()
        if turns:
            self.turn(step + 1)

    @ti.ad.grad_for(advance)
    def retreat(self, step, turns):
        if turns:
            self.turn(step)
        self.step.grad()


def test_a_custom_gradient_finds_what_its_call_captured_or_is_refused():
    ring = ReplacedRing(3)
    with pytest.raises(pullback.GradientError, match=r"self\.old, which kernel step .* since the call of advance"):
        with ti.ad.Tape(ring.loss):
            ring.advance(0, turns=False)
            ring.turn(1)
            ring.measure()
    ring.turn(0)
    with ti.ad.Tape(ring.loss):
        ring.advance(0, turns=True)
        ring.advance(1, turns=True)
        ring.measure()
    np.testing.assert_allclose(ring.frames[0].grad[None], grown_in_torch(2)[1], rtol=1e-5)


def test_arrays_of_many_shapes_follow_a_change(quiet):
    factor = 2

    @ti.kernel
    def scale(values: ti.types.ndarray()):
        for i in values:
            values[i] *= factor

    for factor in (2, 3, 2):
        for length in (1, 2, 3):
            values = np.ones(length, np.float32)
            scale(values)
            assert values.tolist() == [factor] * length


def test_nothing_that_was_captured_is_kept_alive():
    class Settings:
        @staticmethod
        def size():
            return 1

    held = {"settings": Settings(), "fields": [scalar(2)]}
    held["settings"].owner = held["settings"]

    @ti.kernel
    def read() -> float:
        return ti.static(held["settings"].owner.size()) * sum([field[None] for field in held["fields"]])

    assert read() == 2
    references = [weakref.ref(value) for value in (held["settings"], held["fields"][0], Settings)]
    held.clear()
    del Settings
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
