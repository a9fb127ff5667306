"""Each form that the back end gives an access, against NumPy."""

import numpy as np
import pytest

import pullback.taichi as ti

ROWS = 37


@pytest.mark.parametrize("columns", [2, 3, 4, 5])
def test_strided_writes_leave_the_gaps_alone(engine, columns):
    x = ti.field(ti.f32, (ROWS, columns))

    @ti.kernel
    def write():
        for i in range(ROWS + 1):
            if i % 3 != 1:
                x[i, 0] = i
                x[i, columns - 1] += 2 * i

    expected = np.arange(ROWS * columns, dtype=np.float32).reshape(ROWS, columns)
    x.from_numpy(expected)
    write()
    rows = np.array([i for i in range(ROWS) if i % 3 != 1])
    expected[rows, 0] = rows
    expected[rows, -1] += 2 * rows
    np.testing.assert_array_equal(x.to_numpy(), expected)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64, ti.i32, ti.u8])
def test_extremes_pass_over_idle_lanes_and_nan(engine, dtype):
    x, ends = ti.field(dtype, ROWS), ti.field(dtype, 2)

    @ti.kernel
    def find():
        for i in x:
            if i % 4 != 0:
                ti.atomic_min(ends[0], x[i])
                ti.atomic_max(ends[1], x[i])

    values = np.random.default_rng(0).integers(10, 200, ROWS).astype(x.to_numpy().dtype)
    values[0], values[4] = 0, 255
    if values.dtype.kind == "f":
        values[[1, 18]] = np.nan
    x.from_numpy(values)
    ends.fill(100)
    find()
    seen = values[np.arange(ROWS) % 4 != 0]
    assert ends.to_numpy().tolist() == [np.nanmin(seen), np.nanmax(seen)]


@pytest.mark.parametrize("width", [2, 3, 4, 6])
@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
def test_stencils_at_indices_from_data_reach_the_last_cell(engine, dtype, width):
    grid = ti.field(dtype, (5, 9), needs_grad=True)
    corner = ti.Vector.field(2, ti.i32, ROWS)
    loss = ti.field(dtype, (), needs_grad=True)

    @ti.kernel
    def sample():
        for p in corner:
            for i, j in ti.static(ti.ndrange(2, width)):
                loss[None] += (1 + i + 2 * j) * grid[corner[p] + ti.Vector([i, j])] ** 2

    random = np.random.default_rng(0)
    values = random.integers(-9, 9, (5, 9))
    corners = random.integers(0, [4, 10 - width], (ROWS, 2))
    corners[20] = 3, 9 - width
    grid.from_numpy(values)
    corner.from_numpy(corners)
    with ti.ad.Tape(loss):
        sample()
    weights = np.zeros((5, 9))
    for i, j in corners:
        weights[i : i + 2, j : j + width] += 1 + np.arange(2)[:, None] + 2 * np.arange(width)
    assert loss[None] == (weights * values**2).sum()
    np.testing.assert_array_equal(grid.grad.to_numpy(), 2 * weights * values)
