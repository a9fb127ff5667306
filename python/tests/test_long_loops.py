"""The memory that a long loop takes for its reverse."""

import numpy as np
import pytest
from support import assert_values, field_of, integers_of, refused, run_python, uniform

import pullback
import pullback.taichi as ti


def decay(start, rate, trips):
    """The last of `s = s * rate + sin(s) / 8`, and its derivatives by the start and the rate."""
    s, by_start, by_rate = start, 1.0, 0.0
    for _ in range(trips):
        slope = rate + np.cos(s) / 8
        s, by_start, by_rate = s * rate + np.sin(s) / 8, by_start * slope, by_rate * slope + s
    return s, by_start, by_rate


def test_a_serial_loop_counts_in_the_peak_and_recomputes_under_a_limit(engine):
    trips = 20_001 if engine == "cuda" else 300_001
    gain, loss = field_of(1 + 1 / trips), field_of(0.0)

    @ti.kernel
    def compound(count: int):
        s = 1.0
        ti.loop_config(serialize=True)
        for _ in range(count):
            s = s * gain[None]
        loss[None] = s

    peaks = []
    for limit in (None, 100_000):
        with ti.ad.Tape(loss, memory_limit=limit) as tape:
            compound(trips)
        assert_values(gain.grad, trips * (1 + 1 / trips) ** (trips - 1), 1e-9)
        peaks.append(tape.peak_bytes)
    assert peaks[0] >= 8 * trips
    assert peaks[1] <= 100_000


def test_loops_of_every_kind_and_length_are_recomputed_rightly(engine):
    counts = np.array([0, 1, 63, 64, 65, -3, 128, 200, 4097 if engine != "cuda" else 130])
    starts = uniform(len(counts))
    x, trips, rate, loss = field_of(starts), integers_of(counts), field_of(0.875), field_of(0.0)

    @ti.kernel
    def run():
        for i in x:
            s = x[i]
            for _ in range(i - 2, i - 2 + trips[i]):
                s = s * rate[None] + ti.sin(s) / 8
            loss[None] += s
            t, done = x[i], 0
            while True:
                for _ in range(trips[i] % 3):
                    t = t * rate[None] + ti.sin(t) / 8
                done += 1
                if done >= trips[i]:
                    break
            loss[None] += t
            for _ in range(trips[i]):
                x[i] = x[i] * rate[None] + ti.sin(x[i]) / 8
            loss[None] += x[i]

    with ti.ad.Tape(loss, memory_limit=2**21, retain_grad=False) as tape:
        run()
    expected = np.array(
        [
            2 * np.array(decay(start, 0.875, count)) + decay(start, 0.875, max(count, 1) * (count % 3))
            for start, count in zip(starts, counts, strict=True)
        ]
    )
    assert_values(loss, expected[:, 0].sum())
    assert_values(x.grad, expected[:, 1])
    assert_values(rate.grad, expected[:, 2].sum())
    assert tape.peak_bytes <= 2**21


@pytest.mark.parametrize("name", ["machine_code", "gpu"])
def test_a_limit_too_small_for_the_checkpoints_names_the_loop(name, request):
    request.getfixturevalue(name)
    x, loss = ti.Vector.field(100, float, (), needs_grad=True), field_of(0.0)
    x.fill(0.5)

    @ti.kernel
    def approach_one(count: int):
        v, done = x[None], 0
        while done < count:  # here
            v = v * (2 - v)
            done += 1
        loss[None] = v.sum()

    with refused(pullback.OutOfMemory, "raise the limit"), ti.ad.Tape(loss, memory_limit=20_000):
        approach_one(2000)
    with ti.ad.Tape(loss, memory_limit=20_000):
        approach_one(2)
    assert_values(x.grad, np.full(100, 0.5))


def test_a_loop_that_overwrites_too_much_is_refused_and_finishes(engine):
    x, gain, loss = field_of([1.0, 2.0]), field_of(-1.0), field_of(0.0)

    @ti.kernel
    def flip(count: int):
        for i in x:
            done = 0
            while done < count:
                x[i] *= gain[None]  # here
                done += 1
            loss[None] += x[i]

    with refused(pullback.OutOfMemory, "several launches"), ti.ad.Tape(loss, memory_limit=2000):
        flip(5001 if engine == "cuda" else 500_001)
    assert_values(x, [-1, -2])
    with ti.ad.Tape(loss, memory_limit=100_000):
        flip(2)
    assert_values(gain.grad, 6)


def test_a_tape_inside_forward_mode_recomputes_too(machine_code):
    trips = 100_000
    gain, loss = field_of(1.0), field_of(0.0)

    @ti.kernel
    def compound(count: int):
        s = 1.0
        ti.loop_config(serialize=True)
        for _ in range(count):
            s = s * gain[None]
        loss[None] = s

    peaks = []
    for limit in (None, 100_000):
        with ti.ad.FwdMode(loss, gain), ti.ad.Tape(loss, memory_limit=limit) as tape:
            compound(trips)
        assert_values(gain.grad.dual, trips * (trips - 1))
        peaks.append(tape.peak_bytes)
    assert peaks[1] <= 100_000 < 8 * trips <= peaks[0]


def test_the_stack_is_freed_after_a_tape_and_after_a_reverse_by_hand(tmp_path):
    script = tmp_path / "compound.py"
    script.write_text("""
import mmap, pathlib
import pullback.taichi as ti
ti.init(default_fp=ti.f64)
gain, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
gain[None] = 1

@ti.kernel
def compound(count: int):
    s = 1.0
    ti.loop_config(serialize=True)
    for _ in range(count):
        s = s * gain[None]
    loss[None] += s

def resident(count):
    with ti.ad.Tape(loss):
        compound(count)
    yield int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    compound.grad(count)
    yield int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

before = max(resident(1))
print(max(resident(10**7)) - before, gain.grad[None])
""")
    result = run_python(script, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    grown, gradient = map(float, result.stdout.split()[-2:])
    assert grown < 20e6
    assert gradient == 2e7
