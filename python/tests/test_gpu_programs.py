"""Whole programs and very large kernels give on a GPU what they give on the CPU."""

import importlib
import sys

import numpy as np
import pytest
import simulator
from support import ENGINES, ROOT, assert_gpu_agrees, assert_values, complex_step, field_of, import_text, uniform

import pullback.taichi as ti

SMALL = {
    "soft_body": {"cells": 16, "steps": 8},
    "robot": {"steps": 20},
    "waves": {"cells": 24, "steps": 12},
    "smoke": {"cells": 16, "steps": 3},
    "volume": {"voxels": 8, "pixels": 12},
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setitem(sys.modules, "taichi", ti)
    monkeypatch.syspath_prepend(ROOT / "examples/simulators")
    return importlib.import_module


@pytest.mark.parametrize("name", SMALL)
def test_a_simulator(load, name):
    def program():
        model = load(name).make(**SMALL[name])
        losses = [model.step() for _ in range(2)]
        return losses, np.concatenate([field.grad.to_numpy().ravel() for field in model.parameters])

    assert_gpu_agrees(program, 1e-7)


def test_the_cloth_on_a_table(load):
    def program():
        example = load("cloth_on_table")
        cloth = example.Cloth(points=5, steps=60)
        cloth.target.from_numpy(cloth.snapshots(example.TRUTH))
        return cloth.misfit(np.log(example.FIRST_GUESS))

    assert_gpu_agrees(program, 1e-8)


def test_the_curtain(tmp_path):
    text = (ROOT / "examples/cloth.py").read_text().replace("ti.init(arch=ti.cpu)", "")

    def program():
        cloth = import_text(tmp_path / "curtain.py", text)
        cloth.STEPS = 4
        cloth.log_stiffness[None] = 3
        with ti.ad.Tape(cloth.loss):
            cloth.simulate()
            cloth.compare()
        return cloth.position.to_numpy(), cloth.position.grad.to_numpy(), cloth.velocity.grad.to_numpy()

    assert_gpu_agrees(program, 1e-4, default_fp=ti.f32)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_benchmarks_cloth(tmp_path, tuned, deterministic):
    cloth = import_text(tmp_path / "sheet.py", (ROOT / "bench/kernels/cloth.py").read_text())
    cloth.DT = 0.01

    def program():
        return cloth.kernel_model(ti, cloth.Problem(size=6, steps=40, row=1), tuned)()

    assert_gpu_agrees(program, 2e-3, default_fp=ti.f32, deterministic=deterministic)


@pytest.mark.simulated
def test_a_kernel_in_pieces_is_linked(gpu, monkeypatch):
    monkeypatch.setitem(ENGINES, "cuda", {"piece_size": 200})
    ti.init(default_fp=ti.f64)
    x, loss = field_of(uniform(150)), field_of(0.0)

    @ti.kernel
    def measure():
        for i in x:
            v = x[i]
            for k in ti.static(range(25)):
                v += 0.1 * ti.sin(v * x[(i + k) % 150])
            loss[None] += v

    def expected(x):
        v = x
        for k in range(25):
            v = v + 0.1 * np.sin(v * np.roll(x, -k))
        return v.sum()

    def run():
        with ti.ad.Tape(loss):
            measure()

    assert simulator.count(run).links >= 2
    assert_values(x.grad, complex_step(expected, uniform(150)))


def test_a_kernel_with_more_arguments_than_a_parameter_holds(gpu):
    count = 520
    x, loss = field_of(uniform(4)), field_of(0.0)
    weights = [ti.field(float, ()) for _ in range(count)]
    for number, weight in enumerate(weights):
        weight[None] = number

    @ti.kernel
    def measure(scale: float):
        for i in x:
            total = 0.0
            for weight in ti.static(weights):
                total += weight[None]
            loss[None] += scale * total * x[i]

    with ti.ad.Tape(loss):
        for scale in range(8):
            measure(scale)
    assert_values(loss, sum(range(8)) * sum(range(count)) * uniform(4).sum())
    assert_values(x.grad, np.full(4, sum(range(8)) * sum(range(count))))
