"""Long runs leave memory flat. Each has a process of its own, and is measured once it has warmed up."""

import json

import pytest
from support import run_python

PROGRAM = """
import ctypes, gc, json, resource, sys
import numpy as np
import pullback.taichi as ti

class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Heap

def held():
    sys._clear_type_cache()  # It keeps up to 4096 names alive.
    gc.collect()
    heap = libc.mallinfo2()
    with open("/proc/self/statm") as sizes:
        resident = int(sizes.read().split()[1]) * resource.getpagesize()
    with open("/proc/self/maps") as maps:
        count = len(maps.readlines())
    return {"heap": heap.used + heap.mapped, "resident": resident, "objects": sys.getallocatedblocks(), "maps": count}

@ti.kernel
def step(x: ti.template(), grid: ti.template(), rate: float):
    for i in grid:
        grid[i] = 0
    for i in x:
        while x[i] > 1:
            x[i] *= rate
        grid[int(x[i] * 63)] += x[i]
    for i in x:
        x[i] += ti.sin(grid[i % 64] / 1000)

@ti.kernel
def weigh(x: ti.template(), weights: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += weights[i] * x[i]

def start():
    global x, grid, loss
    ti.init(cpu_max_num_threads=2)
    x, grid, loss = (ti.field(float, shape, needs_grad=True) for shape in (20_000, 64, ()))

def differentiate(**options):
    x.fill(1.5)
    with ti.ad.Tape(loss, **options):
        for _ in range(3):
            step(x, grid, 0.9)
        weigh(x, np.ones(20_000, np.float32), loss)
    assert x.grad[7] != 0

def checkpoint():
    differentiate(memory_limit=2**21, retain_grad=False)

def restart():
    start()
    differentiate()

def make_arrays():
    weigh(x, ti.ndarray(float, 20_000), loss)

def layer():
    import torch
    from pullback.torch import differentiable

    def simulate(start):
        x.from_torch(start)
        step(x, grid, 0.9)
        return x.to_torch()

    differentiable(simulate)(torch.full((20_000,), 1.5, requires_grad=True)).sum().backward()

action, count = globals()[sys.argv[1]], int(sys.argv[2])
start()
for _ in range(count // 5):
    action()
before = held()
for _ in range(count):
    action()
print(json.dumps({name: value - before[name] for name, value in held().items()}))
"""


@pytest.mark.parametrize(
    ("action", "count"),
    [("differentiate", 1000), ("checkpoint", 1000), ("layer", 1000), ("make_arrays", 10_000), ("restart", 100)],
)
def test_memory_stays_flat(tmp_path, action, count):
    (tmp_path / "repeat.py").write_text(PROGRAM)
    done = run_python("repeat.py", action, count, folder=tmp_path, PULLBACK_CACHE_DIR=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stderr
    growth = json.loads(done.stdout)
    allowed = {"heap": 2**17, "resident": 2**23, "objects": 90, "maps": 20}
    assert {name: value for name, value in growth.items() if value > allowed[name]} == {}
