"""Custom gradients and gradients by hand, against Taichi itself."""

from pathlib import Path

import numpy as np
from support import run_python


def test_the_autodiff_api_gives_the_same_results_as_on_taichi(tmp_path):
    script = Path(__file__).with_name("portable_gradients.py")
    for done in (
        run_python(script, "taichi.npz", folder=tmp_path, TI_SKIP_VERSION_CHECK="ON", TI_OFFLINE_CACHE="0"),
        run_python("-W", "error", "-m", "pullback.taichi", script, "pullback.npz", folder=tmp_path),
    ):
        assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "taichi.npz") as theirs, np.load(tmp_path / "pullback.npz") as ours:
        assert ours.files == theirs.files != []
        for name, expected in theirs.items():
            assert np.isfinite(expected).all() and expected.any(), name
            np.testing.assert_allclose(ours[name], expected, rtol=1e-10, err_msg=name)
