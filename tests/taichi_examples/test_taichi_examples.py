"""A few quick ones of Taichi's examples. compare.py runs them all."""

import os
import subprocess
import sys

import catalogue
import compare
import numpy as np
import pytest


@pytest.mark.parametrize("name", ["simulation/ad_gravity", "simulation/odop_solar"])
def test_an_example_agrees_with_taichi(tmp_path, name):
    agrees, report = compare.check_agreement(name, compare.examples()[name].read_text(encoding="utf-8"), tmp_path)
    assert agrees, report


def test_the_kernels_of_taichi_ngp_agree_with_taichi_and_numpy(tmp_path):
    variables = {"MPLBACKEND": "agg", "TI_SKIP_VERSION_CHECK": "ON", "PYTHONPATH": compare.HERE.parents[1] / "python"}

    def render(*launcher, options=()):
        output = tmp_path / "frame.npz"
        script = compare.HERE / "ngp_frame.py", compare.examples()["rendering/taichi_ngp"], output, *options
        subprocess.run([sys.executable, *launcher, *script], cwd=tmp_path, env=os.environ | variables, check=True)
        with np.load(output) as frame:
            return dict(frame)

    ours, theirs = render("-m", "pullback.taichi"), render(options=["--numpy-layers"])
    assert np.count_nonzero(theirs["opacity"]) > 40
    for name, expected in theirs.items():
        assert compare.distance(ours[name], expected) < 2e-3, name


def test_the_catalogue_fits_the_installed_examples():
    examples = compare.examples()
    assert {*catalogue.REFUSED, *catalogue.SKIPPED} <= examples.keys()
    for name, adjustment in (catalogue.ADJUSTED | catalogue.ONLY_RUN).items():
        compile(adjustment.apply(examples[name].read_text(encoding="utf-8")), name, "exec")


def test_no_difference_goes_unseen():
    theirs = np.array([3, 4, np.nan])
    assert compare.distance(np.array([3, 4.5, np.nan]), theirs) == 0.1
    for ours in (None, np.array([3.0, 4, 0]), np.array([np.nan, 4, np.nan]), theirs[:2], theirs.astype(np.float32)):
        assert compare.distance(ours, theirs) == np.inf
    assert compare.distance(np.array([1e-30]), np.zeros(1)) > 1
