"""When the host waits for the GPU, and how threads and Ctrl-C get on with its queue."""

import queue
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulator
from support import assert_values, field_of, integers_of, uniform

import pullback.taichi as ti

N = 20


def make_kernels():
    x, y, loss, index = field_of(uniform(N)), field_of(uniform(N, 1)), field_of(0.0), integers_of(np.arange(N) // 3)

    @ti.kernel
    def locals_across_loops(n: int):
        total = 0.0
        for i in x:
            total += x[i]
        for i in x:
            x[i] += 0.01 * total

    @ti.kernel
    def reduction(n: int):
        for i in x:
            loss[None] += x[i] ** 2

    @ti.kernel
    def while_loop(n: int):
        for i in x:
            while x[i] > 0.4:
                x[i] *= 0.9 * ti.cos(x[i] / 4)

    @ti.kernel
    def indices_from_data(n: int):
        for i in x:
            y[index[i]] += x[index[index[i]]] ** 2

    @ti.kernel
    def bound_from_argument(n: int):
        for i in range(n - 1):
            y[i] = x[i + 1] * x[i]

    return [locals_across_loops, reduction, while_loop, indices_from_data, bound_from_argument], x, loss


@pytest.mark.simulated
@pytest.mark.parametrize("options", [{}, {"deterministic": True}, {"check_out_of_bound": True}], ids=str)
def test_launches_and_writes_do_not_wait(gpu, options):
    ti.init(default_fp=ti.f64, **options)
    kernels, x, loss = make_kernels()

    def run():
        for _ in range(3):
            for kernel in kernels:
                kernel(N)
            x[3] = 0.5

    counts = [simulator.count(run)]
    with ti.ad.Tape(loss):
        counts.append(simulator.count(run))
    assert [(each.waits, each.copies_to_host, each.copies_to_device) for each in counts] == [(0, 0, 0)] * 2
    assert counts[0].launch_calls >= 15 and x.grad.to_numpy().any()


@pytest.mark.simulated
def test_a_backward_pass_waits_as_often_however_long_it_is(gpu):
    kernels, x, loss = make_kernels()

    def run(steps):
        with ti.ad.Tape(loss):
            for kernel in kernels * steps:
                kernel(N)

    run(10)
    short, long = (simulator.count(lambda steps=steps: run(steps)) for steps in (2, 10))
    assert short.copies_to_host == long.copies_to_host <= 3 and x.grad.to_numpy().any()


@pytest.mark.simulated
def test_results_numpy_arguments_and_bounds_from_data_wait(gpu):
    x, length, array = ti.field(int, N), ti.field(int, ()), np.zeros(1, np.int32)

    @ti.kernel
    def grow():
        length[None] += 2

    @ti.kernel
    def result() -> int:
        return length[None]

    @ti.kernel
    def export(out: ti.types.ndarray()):
        out[0] = length[None]

    @ti.kernel
    def mark():
        for i in range(length[None]):
            x[i] = 1

    results = []
    for action in (lambda: results.append(result()), lambda: export(array), mark):
        grow()
        assert simulator.count(action).waits > 0
    assert (results, array[0], x.to_numpy().sum()) == ([2], 4, 6)


@pytest.mark.simulated
def test_sync_leaves_nothing_to_run(gpu):
    (_, reduction, *_), *_ = make_kernels()

    def run():
        for _ in range(30):
            reduction(N)
        ti.sync()

    ti.sync()
    assert simulator.count(run).kernels_run == 30 and simulator.get("pending") == 0


def test_copies_come_after_the_launches_before_them(gpu):
    x = ti.field(int, N)

    @ti.kernel
    def count():
        for i in x:
            x[i] += 1

    for _ in range(20):
        count()
    assert x[0] == 20
    for _ in range(20):
        count()
    x.from_numpy(np.arange(N, dtype=np.int32))
    count()
    np.testing.assert_array_equal(x.to_numpy(), np.arange(N) + 1)


def test_a_new_kernel_comes_after_those_that_are_held(gpu):
    x = integers_of(0)

    @ti.kernel
    def count():
        x[None] += 1

    @ti.kernel
    def double():
        x[None] *= 2

    for _ in range(20):
        count()
    double()
    assert x[None] == 40


def test_threads_take_turns(gpu):
    shared = ti.field(int, N)

    @ti.kernel
    def count(own: ti.types.ndarray()):
        for i in shared:
            shared[i] += 1
            own[i] += i

    def work(rounds):
        own = ti.ndarray(int, N)
        for done in range(rounds):
            count(own)
            assert done % 7 != 0 or own[1] == done + 1
        return own.to_numpy()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(30, 38)))
    np.testing.assert_array_equal(results, np.outer(range(30, 38), range(N)))
    np.testing.assert_array_equal(shared.to_numpy(), sum(range(30, 38)))


@pytest.fixture
def interrupt():
    """Presses Ctrl-C soon after it is called. A test must pass whatever the moment."""
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield timer.start
    timer.cancel()
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("later", [0, 300])
@pytest.mark.parametrize("deterministic", [False, True])
def test_ctrl_c_ends_an_endless_loop_and_the_queue_behind_it(gpu, interrupt, later, deterministic):
    ti.init(default_fp=ti.f64, deterministic=deterministic)
    x, sums, total, steps = field_of(uniform(300)), field_of(np.zeros(3)), field_of(0.0), integers_of(0)

    @ti.kernel
    def spin(endless: int):
        for i in x:
            total[None] += x[i]
            sums[i % 3] += x[i]
            while endless and x[i] > 1:
                x[i] += 1e-30

    @ti.kernel
    def count():
        steps[None] += 1

    count()
    spin(1)
    for _ in range(later):
        count()
    with pytest.raises(KeyboardInterrupt):
        interrupt()
        ti.sync()
    assert steps[None] == 1
    sums.fill(0)
    total.fill(0)
    spin(0)
    assert_values(sums, uniform(300).reshape(-1, 3).sum(0))
    assert_values(total, uniform(300).sum())


def test_a_signal_handler_may_read_a_field_during_a_wait(gpu, interrupt, capfd):
    state = integers_of(0)
    seen = queue.SimpleQueue()

    @ti.kernel
    def churn(rounds: int):
        value, left = 0, rounds
        while left:
            value, left = (5 * value + 1) % 64, left - 1
        state[None] += value + 7
        print("done")

    signal.signal(signal.SIGINT, lambda *_: seen.put(state[None]))
    churn(64 * 20_000)
    interrupt()
    ti.sync()
    assert seen.get() == state[None] == 7
    assert capfd.readouterr().out == "done\n"
