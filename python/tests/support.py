"""What the tests of the kernel language share."""

import contextlib
import importlib.util
import linecache
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pullback
import pullback.taichi as ti
from pullback import _core
from pullback.taichi import _setup

ROOT = Path(__file__).resolve().parents[2]

# With so little work per thread, even the tests' small loops are split. One engine treats them as large kernels.
ENGINES = {
    "interpreter": {"interpret": True},
    "4_lanes": {"lanes": 4, "threads": 3, "work_per_thread": 1},
    "8_lanes": {"lanes": 8, "threads": 1, "piece_size": 200, "max_branch_depth": 1},
    "16_lanes": {"lanes": 16, "threads": 2, "work_per_thread": 1},
    "cuda": {},
}
SIMULATED_DRIVER = Path(os.environ.get("PULLBACK_BUILD_DIR", ROOT / "build")) / "cuda-simulator" / "libcuda.so.1"
# A driver that is already chosen stays, so that the same tests can run on a real GPU.
CUDA = {
    "TI_ARCH": "cuda",
    "TI_ENABLE_FALLBACK": "0",
    "PULLBACK_CUDA_DRIVER": os.environ.get("PULLBACK_CUDA_DRIVER") or str(SIMULATED_DRIVER),
}


def use_engine(monkeypatch, name):
    def new_options():
        options = _core.Options()
        for key, value in ENGINES[name].items():
            setattr(options, key, value)
        return options

    monkeypatch.setattr(_setup, "new_options", new_options)
    for variable, value in CUDA.items() if name == "cuda" else ():
        monkeypatch.setenv(variable, value)


def on_cpu_and_gpu(program, **options):
    """What `program` gives on each, in double precision unless `options` say otherwise."""
    results = []
    for arch in ("x64", "cuda"):
        with pytest.MonkeyPatch.context() as patch:
            for variable, value in (CUDA | {"TI_ARCH": arch}).items():
                patch.setenv(variable, value)
            ti.init(**{"default_fp": ti.f64} | options)
        try:
            results.append(program())
        finally:
            ti.reset()
    return results


def assert_gpu_agrees(program, tolerance=1e-11, **options):
    """`program` gives a list of arrays, none of which may be all zeros."""
    for expected, actual in zip(*on_cpu_and_gpu(program, **options), strict=True):
        scale = np.abs(expected).max()
        assert 0 < scale < np.inf
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def uniform(shape, seed=0, low=0.5, high=1.5):
    return np.random.default_rng(seed).uniform(low, high, shape)


def field_of(values, dtype=ti.f64, needs_grad=True):
    field = ti.field(dtype, np.shape(values), needs_grad=needs_grad)
    field.from_numpy(np.asarray(values))
    return field


def integers_of(values):
    return field_of(values, ti.i32, needs_grad=False)


def complex_step(function, values):
    """The gradient of a scalar function, exact to rounding. NumPy orders complex numbers by real part first."""
    gradient = np.zeros(np.shape(values))
    for index in np.ndindex(gradient.shape):
        probe = np.array(values, dtype=complex)
        probe[index] += 1e-40j
        gradient[index] = np.imag(function(probe)) / 1e-40
    return gradient


def central_differences(function, values, step=1e-6):
    gradient = np.zeros(np.shape(values))
    for index in np.ndindex(gradient.shape):
        offset = np.zeros(gradient.shape)
        offset[index] = step
        gradient[index] = (function(values + offset) - function(values - offset)) / (2 * step)
    return gradient


def assert_values(field, expected, tolerance=1e-11):
    """`expected` must not be all zeros, so that a lost gradient cannot pass."""
    expected = np.asarray(expected)
    scale = np.abs(expected).max()
    assert 0 < scale < np.inf
    actual = field.to_numpy()
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def assert_zero(field):
    np.testing.assert_array_equal(field.to_numpy(), 0)


@contextlib.contextmanager
def refused(kind, text):
    """Expects an error that contains `text`, and whose last place is the line of this file marked `# here`."""
    with pytest.raises(kind, match=re.escape(text)) as caught:
        yield
    file, line = re.findall(r'File "(.*)", line (\d+)', str(caught.value))[-1]
    assert linecache.getline(file, int(line)).rstrip().endswith("# here"), caught.value


@contextlib.contextmanager
def one_warning(text):
    """Expects exactly one warning, which contains `text` and names or comes from a line marked `# here`."""
    with pytest.warns(pullback.PullbackWarning, match=re.escape(text)) as caught:
        yield
    (warning,) = caught
    places = [(warning.filename, warning.lineno), *re.findall(r"(\S+\.py)\D+(\d+)", str(warning.message))]
    lines = [linecache.getline(warning.filename, int(line)) for _, line in places]
    assert any(line.rstrip().endswith("# here") for line in lines), warning.message


def import_text(path, text):
    """Kernels are compiled from their source, so generated code needs a file."""
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_on_x(*arguments):
    """Python, with an X server of its own."""
    environment = os.environ | {"PYTHONPATH": str(Path(pullback.__file__).parents[1])}
    command = ["xvfb-run", "-a", "-s", "-screen 0 640x480x24", sys.executable, "-W", "error", *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


def run_python(*arguments, folder, **environment):
    """Runs Python in a process of its own, on the same package as the tests."""
    package = str(Path(pullback.__file__).parents[1])
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": package, "PYTHONUTF8": "1"} | environment,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
        check=False,
    )
