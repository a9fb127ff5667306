"""The short forms of the simulators, and the benchmark that times them."""

import importlib
import json
import re
import sys

import matplotlib.image
import numpy as np
import pytest
from support import ROOT, run_python

import pullback.taichi as ti

FOLDER = ROOT / "examples/simulators"
PORTABLE = ["soft_body", "robot", "waves", "smoke", "volume"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setitem(sys.modules, "taichi", ti)
    monkeypatch.syspath_prepend(FOLDER)
    yield importlib.import_module
    ti.reset()


def slope_along(function, step):
    return (function(step) - function(-step)) / (2 * step)


@pytest.mark.parametrize("name", PORTABLE)
def test_the_gradient_agrees_with_finite_differences(load, name):
    ti.init(default_fp=ti.f64)
    simulator = load(name).make(**load(name).SHORT)
    for _ in range(3):
        simulator.step()
    start = [field.to_numpy() for field in simulator.parameters]
    simulator.step()
    simulator.iteration -= 1
    gradients = [field.grad.to_numpy() for field in simulator.parameters]
    directions = [np.random.default_rng(0).normal(size=values.shape) for values in start]

    def loss(distance):
        for field, values, direction in zip(simulator.parameters, start, directions, strict=True):
            field.from_numpy(values + distance * direction)
        return simulator.evaluate()

    slope = sum(map(np.vdot, gradients, directions))
    assert slope != 0 and slope == pytest.approx(slope_along(loss, 1e-6 * simulator.rate), rel=1e-4)


@pytest.mark.parametrize("name", PORTABLE)
def test_the_loss_falls_and_a_picture_is_drawn(load, name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--short", "--iterations", "30", "--output", str(tmp_path / "a.png")])
    load("descent").main(load(name).make, load(name).SHORT, "")
    first, last = map(float, re.findall(r"first (\S+), last (\S+)", capsys.readouterr().out)[0])
    assert last < first - 0.5 * abs(first)
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.05


def test_the_cloth_has_its_true_gradient_through_collisions_in_place(load):
    ti.init(default_fp=ti.f64)
    example = load("cloth_on_table")
    cloth = example.Cloth(**example.SHORT)
    cloth.target.from_numpy(cloth.snapshots(example.TRUTH))
    assert 0.1 < np.mean(cloth.target.to_numpy()[-1, ..., 1] < 1e-9) < 0.9
    point = np.log(example.FIRST_GUESS)
    slopes = [slope_along(lambda h, axis=axis: cloth.misfit(point + h * axis)[0], 1e-6) for axis in np.eye(3)]
    np.testing.assert_allclose(cloth.misfit(point)[1], slopes, rtol=1e-4)


def test_the_cloths_three_values_are_recovered(tmp_path):
    done = run_python("-W", "error", "-m", "pullback.taichi", FOLDER / "cloth_on_table.py", "--short", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    found, true = np.array(re.findall(r"recovered (\S+), true (\S+)", done.stdout), float).T
    assert len(found) == 3
    np.testing.assert_allclose(found, true, rtol=0.02)
    assert matplotlib.image.imread(tmp_path / "cloth_on_table.png").std() > 0.05


def test_the_benchmark_times_what_was_chosen(tmp_path):
    choice = "--problem", "cloth", "--implementation", "pullback", "pullback-plain"
    done = run_python(ROOT / "bench/kernels", *choice, "--rounds", 2, "--json", "out.json", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    ((problem, rows),) = json.loads((tmp_path / "out.json").read_text())["problems"].items()
    assert problem == "cloth" and list(rows) == ["pullback", "pullback-plain"]
    assert all(len(row["seconds"]) == 2 and row["peak_bytes"] > 1e8 for row in rows.values())


def test_the_benchmark_judges_against_each_peers_best_form(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench/kernels")

    def rows(seconds):
        runs = {kind: {"seconds": 1, "peak_bytes": 1} for kind in ("first_run", "cached_run")}
        return {name: {"median_seconds": time, "peak_bytes": time, **runs} for name, time in seconds.items()}

    results = {
        "cloth": rows({"pullback": 1, "pullback-plain": 2, "taichi": 16, "jax": 9, "jax-recompute": 3}),
        "smoke": rows({"pullback": 4, "pullback-1-thread": 7, "taichi": 1}),
    }
    verdicts = importlib.import_module("report").judge(results, threads=2)
    outcomes = [(verdict["problem"], round(verdict["ratio"], 9), verdict["met"]) for verdict in verdicts]
    assert outcomes[:4] == [("cloth", 8, True), ("cloth", 1.5, False), ("cloth", 16, True), ("smoke", 0.25, False)]
    assert outcomes[4:6] == [("geometric mean", 2, False), ("smoke", 1.75, True)]
    assert outcomes[-1] == ("smoke", 4, False)


@pytest.mark.parametrize("gradient", [[1.0, 2.1], [1.0, np.nan]])
def test_the_benchmark_refuses_results_that_differ(tmp_path, monkeypatch, gradient):
    monkeypatch.syspath_prepend(ROOT / "bench/kernels")
    folders = {name: tmp_path / name for name in ("ours", "theirs")}
    for folder, values in zip(folders.values(), ([1.0, 2.0], gradient), strict=True):
        folder.mkdir()
        np.savez(folder / "results.npz", 3.0, values)
    with pytest.raises(SystemExit, match="gradient 1 of theirs"):
        importlib.import_module("race").require_agreement("smoke", folders)
