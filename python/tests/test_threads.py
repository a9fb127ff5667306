"""Kernels, tapes and `ti.init` from several Python threads."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_values, field_of, run_python, uniform

import pullback
import pullback.taichi as ti


@pytest.fixture(autouse=True)
def _frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_threads(work, count=4):
    start = threading.Barrier(count)

    def run(k):
        start.wait()
        return work(k)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def test_threads_launch_short_and_long_kernels_at_once(machine_code):
    @ti.kernel
    def count(total: ti.template(), scratch: ti.types.ndarray(), trips: int):
        for i in scratch:
            value = 0.0
            for _ in range(trips):
                value = ti.sqrt(value + 2)
            scratch[i] += 1
            total[None] += ti.round(value)

    results = {}

    def work(k):
        total, scratch = ti.field(float, ()), np.zeros(64)
        for launch in range(40):
            count(total, scratch, 70_000 if launch % 10 == k else 20)
            total[None] += 1
        results[k] = total[None], set(scratch)

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(4), (40 * 129, {40}))


def test_python_exits_cleanly_while_a_daemon_thread_launches(tmp_path):
    (tmp_path / "script.py").write_text("""\
import threading, time
import numpy as np
import pullback.taichi as ti

ti.init()
flags = np.zeros(1)

@ti.kernel
def count(flags: ti.types.ndarray(), trips: int):
    flags[0] = 1
    for i in range(1):
        for _ in range(trips):
            flags[i] = ti.sqrt(flags[i] + 1)

def work(trips):
    while True:
        count(flags, trips)

for trips in (1, 1_000_000):
    threading.Thread(target=work, args=(trips,), daemon=True).start()
while not flags.any():
    time.sleep(0.01)
time.sleep(0.1)
""")
    done = run_python("script.py", folder=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_threads_compile_at_once_and_add_into_one_field(engine):
    total = ti.field(ti.i64, 37)

    @ti.func
    def scaled(value, factor: ti.template()):
        return value * factor

    @ti.kernel
    def add(factor: ti.template()):
        for i in total:
            total[i] = total[i] + scaled(i, factor)

    on_threads(lambda k: [add((k + step) % 5) for step in range(100)])
    assert_values(total, 4 * 20 * 10 * np.arange(37))


@ti.kernel
def add_squares(x: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


def test_one_tape_records_all_threads(machine_code):
    inputs, loss = [field_of(uniform(50, seed=k)) for k in range(4)], field_of(0.0)
    with ti.ad.Tape(loss):
        on_threads(lambda k: [add_squares(inputs[k], loss) for _ in range(25)])
    for k, x in enumerate(inputs):
        assert_values(x.grad, 50 * uniform(50, seed=k))


def test_no_grad_in_one_thread_takes_no_gradient_from_another(machine_code):
    x, loss, inside = field_of(uniform(5)), field_of(0.0), threading.Event()

    @ti.ad.no_grad
    def draw():
        inside.set()
        time.sleep(0.2)

    add_squares(x, loss)
    with ti.ad.Tape(loss):
        on_threads(lambda k: draw() if k else inside.wait() and add_squares(x, loss), 2)
    assert_values(x.grad, 2 * uniform(5))


def test_a_second_thread_is_refused_a_tape_and_the_first_is_unharmed(machine_code):
    x, loss = field_of(uniform(5)), field_of(0.0)
    with ti.ad.Tape(loss):
        add_squares(x, loss)
        with pytest.raises(pullback.Unsupported, match="in another thread"):
            on_threads(lambda _: ti.ad.Tape(loss).__enter__(), 1)
    assert_values(x.grad, 2 * uniform(5))


def test_a_child_that_is_forked_during_another_threads_kernel_can_launch(tmp_path):
    (tmp_path / "script.py").write_text("""\
import os, signal, threading
import numpy as np
import pullback.taichi as ti

ti.init()
flags = np.zeros(2)

@ti.kernel
def count(flags: ti.types.ndarray(), trips: int):
    flags[0] = 1
    for _ in range(1):
        for _ in range(trips):
            flags[1] = ti.sqrt(flags[1] + 1)

threads = [threading.Thread(target=count, args=(flags, 10_000_000)) for _ in range(3)]
for thread in threads:
    thread.start()
while not flags[0]:
    pass
if os.fork() == 0:
    signal.alarm(60)
    count(flags, 1_000_000)
    count(flags, 1)
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
""")
    assert run_python("script.py", folder=tmp_path).stdout == "7\n"


def test_a_field_that_is_freed_in_the_middle_of_an_access_is_an_error(interpreter):
    x = ti.field(float, 4)
    elements = x._storage.elements(x._plane, -1)
    ti.init()
    for access in (lambda: elements.copy_out(np.zeros(4, np.float32)), lambda: elements.fill([1])):
        with pytest.raises(pullback.Error, match="the field is gone"):
            access()


def test_a_new_start_in_one_thread_is_an_error_or_nothing_to_the_others(machine_code):
    def work(k):
        sums = set()
        for _ in range(30):
            if k == 0:
                ti.init(default_fp=ti.f64)
                continue
            try:
                x, loss = field_of(np.ones(50)), field_of(0.0)
                add_squares(x, loss)
                sums.add(loss[None])
            except pullback.Error as error:
                assert "ti.init" in str(error)
        return sums

    assert set().union(*on_threads(work)) <= {50}
