"""The example that trains a network through a simulation."""

import importlib
import re
from pathlib import Path

import matplotlib.image
import torch
from support import ROOT, run_python
from torch.testing import assert_close

import pullback


def test_a_short_run_learns_and_draws(tmp_path):
    script = ROOT / "examples/pytorch/crane_controller.py"
    done = run_python(script, "--steps", 12, "--output", "crane.png", folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "PullbackWarning" not in done.stderr and "12/12" in done.stderr
    first, last = map(float, re.findall(r"(\d+\.\d+) m", done.stdout))
    assert last < first / 4
    assert matplotlib.image.imread(tmp_path / "crane.png").std() > 0.05


def test_two_ranks_get_the_gradients_of_one_process_and_learn(tmp_path, monkeypatch):
    examples = ROOT / "examples/pytorch"
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    done = run_python(
        *launcher.split(),
        "--local-addr=127.0.0.1",
        ROOT / "python/tests/crane_ranks.py",
        folder=tmp_path,
        GLOO_SOCKET_IFNAME="lo",
        PYTHONPATH=f"{Path(pullback.__file__).parents[1]}:{examples}",
    )
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(examples)
    expected = importlib.import_module("crane_ranks").train(lambda rollout: rollout)
    assert all(gradient.any() for gradient in expected[-1])
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), dict.fromkeys(["DDP", "FSDP", "FSDP by layer"], expected))
    first, last = map(float, re.findall(r"(\d+\.\d+) m", done.stdout))
    assert last < first / 4
    assert matplotlib.image.imread(tmp_path / "crane_on_ranks.png").std() > 0.05
