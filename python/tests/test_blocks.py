"""Block-level kernels, against NumPy. On the GPU they run natively, and on a tape in their portable form."""

import numpy as np
import pytest
import torch
from support import assert_values, complex_step, field_of, integers_of, refused, run_python, uniform

import pullback
import pullback.taichi as ti
import pullback.torch

block, warp = ti.simt.block, ti.simt.warp
ALL = 0xFFFFFFFF


def in_groups(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def test_threads_are_numbered_with_the_last_index_fastest(device):
    numbers = ti.Vector.field(3, ti.i32, (5, 7), offset=(-2, 3))

    @ti.kernel
    def number(rows: ti.i32):
        block.sync()
        ti.loop_config(block_dim=8)
        for i, j in ti.ndrange((-2, rows - 2), (3, 10)):
            numbers[i, j] = [ti.global_thread_idx(), block.thread_idx(), block.sync_count_nonzero(1)]
            block.mem_sync()
            ti.simt.grid.memfence()

    number(5)
    flat = np.arange(35)
    np.testing.assert_array_equal(numbers.to_numpy().reshape(35, 3).T, [flat, flat % 8, np.where(flat < 32, 8, 3)])


@ti.func
def block_sum(value, size: ti.template()):
    sums = block.SharedArray(size, float)
    own = block.thread_idx()
    sums[own] = value
    block.sync()
    stride = size // 2
    while stride > 0:
        if own < stride:
            sums[own] += sums[own + stride]
        block.sync()
        stride //= 2
    return sums[0]


@ti.kernel
def normalise(x: ti.types.ndarray(), y: ti.types.ndarray()):
    ti.loop_config(block_dim=64)
    for i in x:
        y[i] = x[i] / block_sum(x[i] ** 2, 64)


def normalised(x):
    return np.concatenate([part / (part**2).sum() for part in in_groups(x, 64)])


def test_a_tree_of_sums_with_a_partial_last_block(engine):
    for length in (200, 0, 64, 2500):
        x, y = uniform(length), np.zeros(length)
        normalise(x, y)
        np.testing.assert_allclose(y, normalised(x) if length else [])


def test_a_worker_runs_many_blocks_and_each_starts_from_zeros(device):
    x, y = np.arange(20_001, dtype=np.int32), np.zeros(20_001, np.int32)

    @ti.kernel
    def add_pairs(x: ti.types.ndarray(), y: ti.types.ndarray()):
        ti.loop_config(block_dim=2)
        for i in x:
            total = block.SharedArray((), ti.i32)
            total[None] += x[i]
            block.sync()
            y[i] = total[None]

    add_pairs(x, y)
    np.testing.assert_array_equal(y, np.repeat([pair.sum() for pair in in_groups(x, 2)], 2)[:-1])


def test_shared_arrays_of_matrices_and_their_atomics(engine):
    given = uniform((3, 4, 6, 2, 2), low=-1)
    source, transposed = (ti.Matrix.field(2, 2, float, (3, 4, 6)) for _ in range(2))
    extremes = ti.Vector.field(3, float, 3)
    source.from_numpy(given)

    @ti.func
    def fetch(tile: ti.template(), k):
        return tile[k % 4, k // 4]

    @ti.kernel
    def run():
        ti.loop_config(block_dim=24)
        for b, i, j in source:
            tile = block.SharedArray((4, 6), ti.types.matrix(2, 2, float))
            found = block.SharedArray((1,), ti.types.vector(2, float))
            count = block.SharedArray(1, ti.i64)
            unused = block.SharedArray(9, float) if ti.static(False) else None  # noqa: F841
            tile[i, j] = source[b, i, j]
            ti.atomic_max(found[0][0], source[b, i, j][0, 1])
            ti.atomic_min(found[0].y, source[b, i, j][0, 1])
            ticket = ti.atomic_add(count[0], 1)
            block.sync()
            transposed[b, i, j] = fetch(tile, i * 6 + j)
            if ticket == 5:
                extremes[b] = [found[0].x, found[0].y, count[0]]

    run()
    assert_values(transposed, given.swapaxes(1, 2).reshape(given.shape))
    corner = given[..., 0, 1].reshape(3, -1)
    assert_values(extremes, np.stack([corner.max(1), corner.min(1), [24] * 3], 1))


def test_a_block_sees_its_writes_to_fields_after_a_barrier(device):
    x, y, totals, everything = field_of(uniform(96)), field_of(np.zeros(96)), field_of(np.zeros(3)), field_of(0.0)

    @ti.kernel
    def run():
        ti.loop_config(block_dim=32)
        for i in x:
            before = totals[i // 32]
            block.sync()
            totals[i // 32] += x[i]
            block.sync()
            y[i] = totals[i // 32] - before
            block.sync()
            totals[i // 32] += 1
            everything[None] += x[i]

    run()
    sums = uniform(96).reshape(3, 32).sum(1)
    assert_values(y, np.repeat(sums, 32))
    assert_values(totals, sums + 32)
    assert_values(everything, sums.sum())


def test_votes_end_and_skip_the_trips_of_a_block(engine):
    given = np.random.default_rng(0).integers(1, 30, 110)
    start, result = integers_of(given), ti.Vector.field(2, ti.i32, 110)

    @ti.kernel
    def run():
        ti.loop_config(block_dim=40)
        for i in start:
            left, seen, other = start[i], 0, 1
            for trip in range(100):
                if block.sync_all_nonzero(left <= 0):
                    break
                left -= 3
                if not block.sync_any_nonzero(left == 2):
                    continue
                seen, other = other + trip * block.sync_count_nonzero(left > 0), seen
            result[i] = [left, seen]

    run()
    expected = []
    for left in in_groups(given, 40):
        seen, other, trip = 0, 1, 0
        while (left > 0).any():
            left = left - 3
            if (left == 2).any():
                seen, other = other + trip * (left > 0).sum(), seen
            trip += 1
        expected += [[each, seen] for each in left]
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_shuffles(engine):
    given = np.random.default_rng(0).integers(1, 1000, 100)
    x, result = integers_of(given), ti.Vector.field(8, ti.f64, 100)

    @ti.kernel
    def run(offset: ti.i32):
        ti.loop_config(block_dim=48)
        for i in x:
            v = x[i]
            result[i] = [
                warp.shfl_sync_i32(ALL, v, v),
                warp.shfl_up_i32(ALL, v, offset),
                warp.shfl_down_i32(ti.u32(ALL), v, offset),
                warp.shfl_xor_i32(-1, v, offset),
                warp.shfl_sync_f32(ALL, v / 4, 33),
                warp.shfl_up_f32(ALL, v / 4, 1),
                warp.shfl_down_f32(ALL, v / 4, 16),
                warp.shfl_xor_f32(ALL, v / 4, 31),
            ]

    run(5)
    expected = []
    for lanes in (part for whole in in_groups(given, 48) for part in in_groups(whole, 32)):
        padded = np.pad(lanes, (0, 32 - len(lanes)))
        for k, v in enumerate(lanes):
            sources = [v % 32, k - 5, k + 5, k ^ 5, 1, k - 1, k + 16, k ^ 31]
            expected.append(np.array([padded[s] if 0 <= s < 32 else v for s in sources]) / ([1] * 4 + [4] * 4))
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_votes_of_the_lanes_that_take_a_branch(engine):
    given = np.random.default_rng(1).integers(0, 4, 150)
    given[32:64], given[64:96] = 3, given[64:96] % 2
    x, result = integers_of(given), ti.Vector.field(7, ti.u32, 150)

    @ti.kernel
    def run():
        for i in x:
            if x[i] != 0:
                mask, is_high = warp.active_mask(), x[i] > 1
                warp.sync(mask)
                result[i] = [
                    mask,
                    warp.ballot(is_high),
                    warp.all_nonzero(mask, is_high),
                    warp.any_nonzero(mask, is_high),
                    warp.unique(mask, is_high),
                    warp.match_any(mask, ti.i64(x[i]) << 40),
                    warp.match_all(mask, x[i]),
                ]
            block.sync()

    run()
    expected = []
    for lanes in in_groups(given, 32):
        bits, high = 1 << np.arange(len(lanes)), lanes[lanes != 0] > 1
        mask = bits[lanes != 0].sum()
        for v in lanes:
            votes = [mask, bits[lanes > 1].sum(), high.all(), high.any(), high.all() or not high.any()]
            same = bits[lanes == v].sum()
            expected.append([*votes, same, mask * (same == mask)] if v else [0] * 7)
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_lanes_leave_a_loop_at_different_trips(engine):
    given = np.random.default_rng(2).integers(0, 6, (70, 2))
    bounds, result = integers_of(given), ti.field(ti.i32, 70)

    @ti.kernel
    def run():
        for i in result:
            total = 0
            for k in range(bounds[i, 0], bounds[i, 1] + 2):
                total += k * ti.math.popcnt(warp.active_mask())
            result[i] = total

    run()
    expected = []
    for lanes in in_groups(given, 32):
        trips = lanes[:, 1] + 2 - lanes[:, 0]
        expected += [sum((begin + t) * (trips > t).sum() for t in range(end + 2 - begin)) for begin, end in lanes]
    np.testing.assert_array_equal(result.to_numpy(), expected)


def test_nobody_waits_for_a_thread_that_ends(engine):
    x, y = field_of(uniform(100)), field_of(np.zeros(100))

    @ti.kernel
    def run(length: ti.i32):
        ti.loop_config(block_dim=64)
        for i in range(128):
            value = x[i]
            if i >= length:
                continue
            y[i] = value / block_sum(value**2, 64)

    run(100)
    assert_values(y, normalised(uniform(100)))


def test_divergence_is_an_error_and_the_next_launch_works(engine):
    y = ti.field(ti.i32, 128)

    @ti.kernel
    def in_both_arms(limit: ti.i32):
        for i in y:
            if i < limit:
                block.sync()
                y[i] = 1
            else:
                y[i] = block.sync_count_nonzero(1)  # here

    @ti.kernel
    def after_uneven_loop():
        for i in y:
            for _ in range(i % 3):
                block.sync()
            block.sync()  # here

    @ti.kernel
    def with_too_wide_a_mask(mask: ti.u32):
        for i in y:
            own = mask | ti.u32(y[i] < 0)
            if i % 32 < 16:
                y[i] = warp.shfl_xor_i32(own, i, 1)
            warp.sync(ALL)  # here

    for launch in (lambda: in_both_arms(40), after_uneven_loop, lambda: with_too_wide_a_mask(0x1FFFF)):
        with refused(pullback.Error, "passed by a barrier or a warp operation"):
            launch()
            ti.sync()
    in_both_arms(0)
    with_too_wide_a_mask(0xFFFF)
    np.testing.assert_array_equal(y.to_numpy(), [i ^ 1 if i % 32 < 16 else 128 for i in range(128)])


def test_an_index_outside_a_shared_array_is_an_error_where_it_is_used(engine):
    y = ti.field(ti.i32, 8)

    @ti.kernel
    def run(shift: ti.i32, column: ti.i32):
        for i in y:
            table = block.SharedArray((8, 2), ti.i32)
            table[i, column] = i + 1  # here
            block.sync()
            y[i] = ti.select(i > 0, table[i - shift, 0], -1)  # here

    for arguments, text in [((0, 2), "index 2 is out of range for axis 1"), ((2, 0), "index -1 is out of range")]:
        with refused(pullback.OutOfRange, text):
            run(*arguments)
            ti.sync()
    run(1, 0)
    np.testing.assert_array_equal(y.to_numpy(), [-1, *range(1, 8)])


def test_what_no_block_can_do_is_refused(interpreter):
    @ti.kernel
    def shared(size: ti.template(), shape: ti.template()):
        ti.loop_config(block_dim=size)
        for _ in range(4):
            block.SharedArray(shape, ti.math.vec4)  # here

    @ti.kernel
    def outside():
        block.SharedArray(4, float)  # here

    @ti.kernel
    def subgroup():
        for i in range(4):
            ti.simt.subgroup.reduce_add(i)  # here

    sparse = ti.field(ti.f32)
    ti.root.pointer(ti.i, 4).dense(ti.i, 4).place(sparse)

    @ti.kernel
    def over_active_cells():
        for i in sparse:
            sparse[i] = ti.global_thread_idx()  # here

    @ti.func
    def passed_on(v):
        return warp.shfl_up_f32(ALL, v, 1)  # here

    @ti.kernel
    def differentiated():
        for i in range(4):
            ti.ad.grad(passed_on)(1.0 * i)

    for launch, text in [
        (lambda: shared(2048, 4), "block_dim is 2048 but must be from 1 to 1024"),
        (lambda: shared(4, (129, 128)), "take 264192 bytes, but the limit is 262144"),
        (lambda: shared(4, (3, 0)), "each length must be at least 1"),
        (outside, "move it into a parallel `for` loop"),
        (subgroup, "ti.simt.subgroup.reduce_add"),
        (over_active_cells, "loop over a range instead"),
        (differentiated, "use a tape or forward mode on the kernel"),
    ]:
        with refused(ti.TaichiCompilationError, text):
            launch()


def test_too_many_threads_are_refused(device):
    @ti.kernel
    def run(n: ti.i32):
        ti.loop_config(block_dim=1024)
        for _, _ in ti.ndrange(n, n):  # here
            block.sync()

    with refused(pullback.Error, "more than 2000000000 iterations"):
        run(70_000)
        ti.sync()


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("length", "deterministic", "is_native"), [(64, False, True), (64, True, False), (7000, False, False)]
)
def test_a_gpu_uses_its_own_blocks_where_it_can(tmp_path, gpu, length, deterministic, is_native):
    (tmp_path / "script.py").write_text(f"""
import pullback.taichi as ti
ti.init(deterministic={deterministic}, offline_cache=False)
y = ti.field(ti.f64, 64)
@ti.kernel
def run():
    for i in y:
        turned = ti.simt.block.SharedArray({length}, ti.f64)
        turned[63 - i] = i
        ti.simt.block.sync()
        y[i] = turned[i]
run()
assert y.to_numpy().tolist() == list(range(63, -1, -1))
""")
    done = run_python("script.py", folder=tmp_path, PULLBACK_SIMULATOR_DUMP=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert any("pullback_shared_" in file.read_text() for file in tmp_path.glob("*.ptx")) == is_native


def test_a_block_can_write_a_sparse_field(device):
    sparse = ti.field(ti.i32)
    ti.root.pointer(ti.i, 64).dense(ti.i, 16).place(sparse)

    @ti.kernel
    def run():
        for i in range(64):
            sparse[warp.shfl_xor_i32(ALL, i, 1) * 5] = i

    run()
    np.testing.assert_array_equal(sparse.to_numpy()[:320:5], np.arange(64) ^ 1)


class Mixing:
    """Values pass through a shared array and a shuffle, in a loop."""

    def __init__(self):
        self.given, self.weights = uniform(40), uniform(40, 1, -1, 1)
        self.x, self.loss = field_of(self.given), field_of(0.0)
        self.by_place = field_of(self.weights, needs_grad=False)
        self.gradient = complex_step(self.model, self.given)

    def model(self, x):
        for _ in range(3):
            x = np.concatenate([np.sin(part) * part[::-1] + part.sum() for part in in_groups(x, 8)])
        return x @ self.weights

    def run(self):
        mix(self.x, self.by_place, self.loss, 3)


@ti.kernel
def mix(x: ti.template(), weights: ti.template(), loss: ti.template(), rounds: ti.i32):
    ti.loop_config(block_dim=8)
    for i in x:
        tile = block.SharedArray(8, float)
        value = x[i]
        for _ in range(rounds):
            tile[i % 8] = value
            total = block_sum(value, 8)
            value = ti.sin(value) * tile[7 - i % 8] + total
            block.sync()
        loss[None] += value * weights[i]


def test_gradients_on_a_tape(engine):
    mixing = Mixing()
    for _ in range(2):
        with ti.ad.Tape(mixing.loss):
            mixing.run()
            mixing.run()
        assert_values(mixing.x.grad, 2 * mixing.gradient)


def test_gradients_in_forward_mode_by_hand_and_of_second_order(device):
    mixing, seed = Mixing(), uniform(40, 2)
    with ti.ad.FwdMode(mixing.loss, mixing.x, list(seed)):
        mixing.run()
    assert mixing.loss.dual[None] == pytest.approx(mixing.gradient @ seed)

    mixing.loss.grad[None] = 1
    mix.grad(mixing.x, mixing.by_place, mixing.loss, 3)
    assert_values(mixing.x.grad, mixing.gradient)

    with ti.ad.FwdMode(mixing.loss, mixing.x, list(seed)), ti.ad.Tape(mixing.loss):
        mixing.run()
    ahead, behind = (complex_step(mixing.model, mixing.given + step * seed) for step in (1e-7, -1e-7))
    assert_values(mixing.x.grad.dual, (ahead - behind) / 2e-7, 1e-6)


def test_a_reverse_by_hand_refuses_what_a_block_has_overwritten(machine_code):
    x = field_of(uniform(64))

    @ti.kernel
    def square():
        for i in x:
            value = x[i]
            other = ti.cast(warp.shfl_xor_i32(ALL, i, 1), float)
            x[i] = value * value * other

    square()
    x.grad.fill(1)
    with pytest.raises(pullback.GradientError, match="overwrit"):
        square.grad()


def test_gradients_in_pytorch(machine_code):
    @ti.kernel
    def smooth(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i in x:
            y[i] = x[i] * warp.shfl_xor_f32(ALL, x[i], 1)

    @pullback.torch.differentiable
    def function(x):
        middle, y = torch.zeros_like(x), torch.zeros_like(x)
        normalise(x, middle)
        smooth(middle, y)
        return y

    x, weights = torch.tensor(uniform(100), requires_grad=True), uniform(100, 1)
    function(x).backward(torch.tensor(weights))
    expected = complex_step(lambda x: (normalised(x) * normalised(x)[np.arange(100) ^ 1]) @ weights, uniform(100))
    np.testing.assert_allclose(x.grad, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


def test_the_modules_import_under_both_of_taichis_paths(tmp_path):
    (tmp_path / "script.py").write_text("""
import taichi as ti
from taichi.lang.simt import block
from taichi.lang.simt.warp import ballot
from taichi.algorithms import parallel_sort
assert block is ti.simt.block and ballot is ti.lang.simt.warp.ballot is ti.simt.warp.ballot
""")
    done = run_python("-m", "pullback.taichi", "script.py", folder=tmp_path)
    assert done.returncode == 0, done.stderr
