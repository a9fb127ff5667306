"""The example that trains a network through a simulation."""

import re

import matplotlib.image
from support import ROOT, run_python


def test_a_short_run_learns_and_draws(tmp_path):
    script = ROOT / "examples/pytorch/crane_controller.py"
    done = run_python(script, "--steps", 12, "--output", "crane.png", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "PullbackWarning" not in done.stderr and "12/12" in done.stderr
    first, last = map(float, re.findall(r"(\d+\.\d+) m", done.stdout))
    assert last < first / 4
    assert matplotlib.image.imread(tmp_path / "crane.png").std() > 0.05
