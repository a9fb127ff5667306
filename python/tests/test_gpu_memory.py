"""The GPU's memory: running out of it, and giving it back."""

import gc

import numpy as np
import pytest
import simulator
from support import field_of, integers_of, on_cpu_and_gpu, uniform

import pullback
import pullback.taichi as ti

pytestmark = pytest.mark.simulated

N, CELLS, LIMIT = 4, 1024, 100_000
MIB = 1 << 20


class Program:
    """Its kernels keep values, push them, write sparsely and take a bound from data."""

    def __init__(self):
        self.trips, self.length = integers_of([1, 0, 50, 20]), integers_of(N)
        x, y, loss = self.x, self.y, self.loss = field_of(uniform(N)), field_of(uniform(CELLS)), field_of(0.0)
        trips, length = self.trips, self.length

        @ti.kernel
        def advance(scale: int):
            for i in x:
                k = 0
                while k < trips[i] * scale:
                    x[i] += 0.01 / (1 + x[i] * x[i])
                    k += 1

        @ti.kernel
        def spread(scale: int):
            for i in x:
                for k in range(trips[i] * scale):
                    y[i * 256 + k % 256] += 0.01 * x[i]

        @ti.kernel
        def gather(scale: int):
            for i in x:
                v, k = x[i], 0
                while k < trips[i] * scale:
                    v += 0.01 / (v + y[i * 256])
                    k += 1
                x[i] = v
            for i in range(length[None] if scale == 1 else N):
                loss[None] += x[i] ** 2

        self.launches = [(advance, 1), (gather, 1), (spread, 1), (advance, 0), (gather, 2)]

    def reset(self):
        self.x.from_numpy(uniform(N))
        self.y.from_numpy(uniform(CELLS))

    def state(self):
        return np.concatenate([self.x.to_numpy(), self.y.to_numpy(), [self.loss[None]]])

    def gradient(self, memory_limit):
        with ti.ad.Tape(self.loss, memory_limit=memory_limit):
            for kernel, scale in self.launches:
                kernel(scale)
        return self.x.grad.to_numpy()


def expectations():
    program = Program()
    states = [program.state()]
    for kernel, scale in program.launches:
        kernel(scale)
        states.append(program.state())
    program.reset()
    return states, program.gradient(None)


@pytest.mark.parametrize("memory_limit", [None, LIMIT])
def test_each_failed_allocation_gives_the_gradient_or_an_error(gpu, memory_limit):
    (states, expected), _ = on_cpu_and_gpu(expectations)
    assert expected.all()

    def fails(number, for_good):
        # Afresh, since kernels learn how much room they need, and a pool that has the blocks asks for none.
        ti.init(default_fp=ti.f64)
        program, failure = Program(), None
        try:
            with simulator.failing(number, for_good):
                gradient = program.gradient(memory_limit)
        except pullback.OutOfMemory as error:
            failure, state = str(error), program.state()
            assert any(np.allclose(state, each, rtol=1e-11, atol=0) for each in states), (number, failure)
            program.reset()
            gradient = program.gradient(memory_limit)
        np.testing.assert_allclose(gradient, expected, rtol=1e-10, err_msg=str(number))
        np.testing.assert_allclose(program.state(), states[-1], rtol=1e-11, err_msg=str(number))
        return failure

    failures = []
    while failure := fails(len(failures) + 1, for_good=True):
        failures.append(failure)
        fails(len(failures), for_good=False)
    assert all(any(text in each for each in failures) for text in ("to be differentiated", "have not run"))


def test_new_fields_hold_zeros_to_their_last_byte(gpu):
    for length in (1, 7, 9, 255, 1021):
        field = ti.field(ti.u8, length)
        assert not field.to_numpy().any()
        field.fill(9)
        assert field[length - 1] == 9


def test_a_field_that_does_not_fit_is_refused_and_a_smaller_one_is_not(gpu):
    with simulator.leaving(MIB):
        with pytest.raises(pullback.OutOfMemory, match=r"cannot allocate 2097152 bytes on the GPU \(\d+ of its"):
            ti.field(ti.u8, 2 * MIB).fill(1)
        # Each needs the memory of the one before.
        for length in (900_000, 600_000, 800_000):
            field = ti.field(ti.u8, length)
            field[length - 1] = 7
            assert (field[0], field[length - 1]) == (0, 7)
            del field
            gc.collect()


def test_a_tape_that_does_not_fit_runs_with_a_memory_limit(gpu):
    x, loss = field_of(np.ones(1024)), field_of(0.0)

    @ti.kernel
    def square():
        for i in x:
            x[i] = 0.5 + 0.5 * x[i] ** 2

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i]

    def run(**options):
        with ti.ad.Tape(loss, **options):
            for _ in range(100):
                square()
            measure()

    with simulator.leaving(500_000):
        with pytest.raises(pullback.OutOfMemory, match="memory_limit"):
            run()
        run(memory_limit=200_000)
    np.testing.assert_array_equal(x.grad.to_numpy(), 1)


@pytest.mark.parametrize("trips", [3, 120])
def test_a_long_queue_needs_the_scratch_memory_of_one_launch(gpu, trips):
    ti.init(default_fp=ti.f64, deterministic=True)
    x, loss, counts = field_of(uniform(32)), field_of(0.0), integers_of(np.full(32, trips))

    @ti.kernel
    def measure():
        for i in x:
            v, k = 1.0, 0
            while k < counts[i]:
                v *= x[i] / (1 + x[i])
                k += 1
            loss[None] += ti.log(v)

    def run():
        with ti.ad.Tape(loss):
            for _ in range(40):
                measure()

    before = simulator.get("allocations")
    with simulator.leaving(MIB):
        run()
    np.testing.assert_allclose(x.grad.to_numpy(), 40 * trips / uniform(32) / (1 + uniform(32)))
    assert simulator.get("allocations") < before + 30


def test_dropped_arrays_are_reused_in_a_program_that_never_waits(gpu):
    @ti.kernel
    def touch(a: ti.types.ndarray()):
        a[0] = 1

    def run():
        for _ in range(50):
            touch(ti.ndarray(ti.f32, 20_000))

    before = simulator.get("bytes_allocated")
    assert simulator.count(run).waits == 0
    assert simulator.get("bytes_allocated") - before < 3 * 80_000


def test_reset_gives_everything_back(gpu):
    ti.reset()
    gc.collect()
    before = simulator.get("allocations")
    ti.init(default_fp=ti.f64)
    program = Program()
    assert program.gradient(None).all() and simulator.get("allocations") > before + 20
    ti.reset()
    del program
    gc.collect()
    assert simulator.get("allocations") == before


@pytest.mark.parametrize("memory_limit", [None, LIMIT])
def test_memory_is_flat_over_many_tapes(gpu, memory_limit):
    program, used = Program(), []
    for _ in range(8):
        program.reset()
        assert program.gradient(memory_limit).all()
        used.append(simulator.get("bytes_allocated"))
    assert used[3] == used[-1]
