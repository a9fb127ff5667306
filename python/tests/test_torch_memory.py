"""What `pullback.torch.differentiable` keeps for its backward pass."""

import json

import pytest
import torch
from support import run_python
from torch.testing import assert_close
from torch_cases import QUIET
from torch_twins import STEPS, N, Springs

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable

pytestmark = QUIET

GROWTH = """
import json, resource, torch
import pullback.taichi as ti
from pullback.torch import differentiable

ti.init()
Array, WIDTH, STEPS = ti.types.ndarray(), 2048, 200
by_time, state = ti.field(float, (STEPS + 1, WIDTH)), ti.field(float, 50 * WIDTH)

@ti.kernel
def read_row(t: int, table: Array, u: Array, out: Array):
    for i in range(WIDTH):
        out[0] += table[t, i] * u[0] / WIDTH

@ti.kernel
def look_up(t: int, table: Array, u: Array, out: Array):
    out[0] = table[int(abs(u[0])), int(abs(u[0]) * 9)] * u[0]

@ti.kernel
def write_row(t: int, table: Array, u: Array, out: Array):
    for i in range(WIDTH):
        table[t, i] = ti.sin(table[t, i] * u[0])
        out[0] += table[t, i] / WIDTH

@ti.kernel
def in_fields(t: int, table: Array, u: Array, out: Array):
    for i in range(WIDTH):
        by_time[t + 1, i] += ti.sin(by_time[t, i] + u[0])
        out[0] += by_time[t + 1, i] / WIDTH

@ti.kernel
def in_place(t: int, table: Array, u: Array, out: Array):
    for i in state:
        state[i] = ti.sin(state[i] + u[0])
    for _ in range(1):
        out[0] = state[0]

def simulate(step, table, w, steps):
    out = torch.zeros(1)
    for t in range(steps):
        u, out = torch.tanh(out * w + w), torch.zeros(1)
        step(t, table, u, out)
    return out.sum()

table = torch.ones(STEPS, WIDTH)
backward = lambda f: f(torch.ones(1, requires_grad=True)).backward()
by_func = lambda f: torch.func.grad(f)(torch.ones(1))
limited = differentiable(memory_limit=2**23)
simulations = {
    "constant": (backward, differentiable(simulate), read_row, lambda: table),
    "transposed": (backward, differentiable(simulate), read_row, lambda: table.T.contiguous().T),
    "learned": (backward, differentiable(simulate), read_row, lambda: table.clone().requires_grad_()),
    "looked up": (backward, differentiable(simulate), look_up, lambda: table),
    "written": (backward, differentiable(simulate), write_row, table.clone),
    "by torch.func": (by_func, differentiable(simulate), look_up, lambda: table),
    "fields by torch.func": (by_func, differentiable(simulate), in_fields, lambda: table),
    "limited": (backward, limited(simulate), in_place, lambda: table),
}
peaks = []
for steps in (2, STEPS):
    for name, (differentiate, run, step, make_table) in simulations.items():
        differentiate(lambda w: run(step, make_table(), w, steps))
        peaks.append((name, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
print(json.dumps({name: peak - peaks[len(simulations) - 1][1] for name, peak in peaks[len(simulations) :]}))
"""


def test_memory_with_pytorch_in_the_time_loop(tmp_path):
    """A copy of the table for each step would take 330 MB, and the state without a limit 160 MB."""
    (tmp_path / "growth.py").write_text(GROWTH)
    done = run_python("growth.py", folder=tmp_path, TI_ARCH="cpu")
    assert done.returncode == 0, done.stderr
    assert {name: megabytes for name, megabytes in json.loads(done.stdout).items() if megabytes > 60} == {}


@pytest.mark.parametrize("launches", [1, 20, 400], ids=["short segments", "long segments", "one segment"])
def test_a_memory_limit_changes_no_gradient(launches):
    ti.init(default_fp=ti.f64)
    springs = Springs()

    def simulate(x, pushes):
        springs.start(x)
        springs.gain[None] = 0.001
        for _ in range(min(400 // launches, 60)):
            push = springs.position().cos().sum() * pushes / 100
            for t in range(launches):
                springs.step(t % STEPS, push)
        return springs.position().square().sum()

    inputs = [torch.linspace(0, 1, length, dtype=torch.float64, requires_grad=True) for length in (N, STEPS)]
    expected = torch.autograd.grad(differentiable(simulate)(*inputs), inputs)
    y = differentiable(simulate, memory_limit=4000)(*inputs)
    springs.state.fill(0)
    for retains in (True, False):
        assert_close(torch.autograd.grad(y, inputs, retain_graph=retains), expected)
    with pytest.raises(pullback.OutOfMemory, match="memory_limit"):
        differentiable(simulate, memory_limit=10)(*inputs)
    assert_close(torch.autograd.grad(differentiable(simulate)(*inputs), inputs), expected)


@pytest.mark.parametrize(("limit", "error"), [("1 GB", TypeError), (True, TypeError), (0, pullback.InvalidArgument)])
def test_a_bad_memory_limit(limit, error):
    with pytest.raises(error, match="memory_limit is"):
        differentiable(memory_limit=limit)
