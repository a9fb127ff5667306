"""How calls find their compiled code, and what signals may do meanwhile."""

import copy
import gc
import signal
import threading
import time
import weakref

import numpy as np
import pytest
from support import assert_values, field_of, uniform

import pullback
import pullback.taichi as ti


def test_repeated_calls_tell_all_templates_apart(interpreter):
    @ti.kernel
    def describe(value: ti.template(), shift: int) -> float:
        return ti.static(len(repr(value)) + 100 * len(type(value).__name__)) + shift

    values = [1, 1.0, True, 0.0, -0.0, 2**70, 2**70 + 10**22, 1000, "ab", "abc", None, (1, 2), np.float32(1), [1]]
    for _ in range(3):
        values[-1].append(2)
        for value in values:
            assert describe(copy.copy(value), 3) == len(repr(value)) + 100 * len(type(value).__name__) + 3


def test_repeated_calls_still_check_and_convert_their_arguments(interpreter):
    @ti.kernel
    def add(a: ti.i32, b: ti.f32 = 0.5) -> ti.f32:
        return a + b

    assert [add(1, 2), add(True, 2), add(np.int64(1), np.float32(2)), add(1), add(b=1, a=1)] == [3, 3, 3, 1.5, 2]
    with pytest.raises(TypeError, match=r"argument a of kernel add is 1\.5 but must be an integer"):
        add(1.5, 2)
    with pytest.raises(ValueError, match="is 2147483648, which does not fit in i32"):
        add(2**31, 2)
    with pytest.raises(TypeError, match="too many positional arguments"):
        add(1, 2, 3)

    @ti.kernel
    def outer():
        add(1, 2)

    with pytest.raises(ti.TaichiSyntaxError, match="a kernel cannot call the kernel add"):
        outer()


def test_methods_belong_to_their_objects(interpreter):
    @ti.data_oriented
    class Counter:
        def __init__(self, step):
            self.step = step
            self.callback = self.after

        @ti.kernel
        def after(self, count: int) -> int:
            """One step on."""
            return count + self.step

    counters = [Counter(step) for step in range(3)]
    assert [counter.after(10) for counter in counters * 2] == [10, 11, 12] * 2
    assert Counter.after(counters[1], 10) == counters[1].callback(10) == 11
    assert (counters[0].after.__name__, Counter.after.__doc__) == ("after", "One step on.")
    gone = weakref.ref(counters.pop())
    ti.init()
    gc.collect()
    assert gone() is None


def test_repeated_calls_tell_ndarrays_apart_and_keep_none_alive(interpreter):
    @ti.kernel
    def first(values: ti.types.ndarray(), shift: int) -> float:
        return values[0] + shift

    for k in range(20):
        array = ti.ndarray((ti.f32, ti.i32)[k % 2], 1 + k % 3)
        array[0] = k
        assert [first(array, shift) for shift in range(3)] == [k, k + 1, k + 2]
        gone = weakref.ref(array._storage)
        del array
        assert gone() is None


def test_a_new_gradient_or_a_new_start_compiles_again(interpreter):
    x, loss = ti.field(float, ()), field_of(0.0, ti.f32)

    @ti.kernel
    def square():
        loss[None] = x[None] ** 2

    x[None] = 3
    square()
    ti.root.place(x.grad)
    with ti.ad.Tape(loss):
        square()
    assert x.grad[None] == 6
    ti.init()
    with pytest.raises(RuntimeError, match=r"was created before the last ti\.init"):
        square()


def test_structs_as_arguments_results_and_templates(interpreter):
    ray = ti.types.struct(origin=ti.math.vec2, bounces=int)

    @ti.kernel
    def bounce(given: ray, fixed: ti.template()) -> ray:
        return ray(given.origin + fixed.origin, given.bounces + 1)

    fixed = ray([10, 20], 0)
    assert bounce(ray([1, 2], 3), fixed).to_dict() == {"origin": [11, 22], "bounces": 4}
    fixed.origin = [0, 0]
    assert bounce(ray([1, 2], 3), fixed).to_dict() == {"origin": [1, 2], "bounces": 4}


def interrupt_when(condition):
    """From another thread, which can run only if the kernel has given up the GIL."""

    def watch():
        while not condition():
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()


@pytest.fixture
def _interruptible():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@ti.kernel
def spin(flags: ti.types.ndarray(), endless: int):
    for i in flags:
        flags[i] = 1
    for i in flags:
        while endless:
            flags[i] += 1
        flags[i] = -1


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_stops_an_endless_kernel(engine):
    flags = np.zeros(100)
    interrupt_when(flags.any)
    with pytest.raises(KeyboardInterrupt):
        spin(flags, 1)
    spin(flags, 0)
    assert (flags == -1).all()


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_stops_a_backward_pass_and_leaves_the_forward_values(machine_code):
    x, loss, flags = field_of(uniform(5)), field_of(0.0), np.zeros(4)

    @ti.kernel
    def square():
        for i in x:
            x[i] = x[i] ** 2
            loss[None] += x[i]

    slow = ti.ad.grad_replaced(lambda: None)
    ti.ad.grad_for(slow)(lambda: spin(flags, 1))
    interrupt_when(flags.any)
    with pytest.raises(KeyboardInterrupt), ti.ad.Tape(loss):
        square()
        slow()
        square()
    assert_values(x, uniform(5) ** 4)
    with ti.ad.Tape(loss):
        square()
    assert_values(x.grad, 2 * uniform(5) ** 4)


@pytest.mark.usefixtures("_interruptible")
def test_a_signal_handler_may_read_fields_but_not_launch(machine_code):
    x, flags, seen = field_of([1.0, 2.0]), np.zeros(4), []

    def handler(*_):
        seen.append((x[1], x.to_numpy().tolist()))
        spin(flags, 0)

    signal.signal(signal.SIGINT, handler)
    interrupt_when(flags.any)
    with pytest.raises(pullback.Unsupported, match="may read fields but do nothing else"):
        spin(flags, 1)
    assert seen == [(2, [1, 2])]
