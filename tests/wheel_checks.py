"""The wheel in dist/, used outside the checkout in a new virtual environment. `make test-wheel` runs this file."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SIMULATED_DRIVER = ROOT / "build/cuda-simulator/libcuda.so.1"
# What the manylinux standard promises that every system has.
SYSTEM_LIBRARIES = r"ld-linux|linux-vdso|lib(c|m|dl|pthread|gcc_s|stdc\+\+|z)\.so"


def run(*command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel() -> Path:
    wheels = (ROOT / "dist").glob(f"pullback-*-cp3{sys.version_info.minor}-manylinux*.whl")
    return max(wheels, key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="module")
def home(tmp_path_factory, wheel):
    folder = tmp_path_factory.mktemp("a user")
    venv.create(folder / "venv")
    run(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", wheel, folder=folder)
    return folder


@pytest.fixture(scope="module")
def module(home):
    (path,) = home.glob("venv/lib/python*/site-packages/pullback/_core*.so")
    return path


def test_it_runs_the_cloth(home):
    shutil.copy(ROOT / "examples/cloth.py", home)
    output = run("venv/bin/python", "-I", "cloth.py", "--iterations", "2", folder=home)
    first, recovered, true = map(float, re.findall(r"\d+\.\d+", output))
    assert 1.5 * first < recovered < true
    assert "pip install matplotlib" in output


def test_it_carries_its_libraries_and_their_licences(home, module):
    lines = run("ldd", module, folder=home).splitlines()
    carried = [line for line in lines if not re.search(SYSTEM_LIBRARIES, line)]
    assert [line for line in carried if "/pullback.libs/" not in line] == []
    licences = [path.name for path in module.parent.parent.glob("pullback-*.dist-info/licenses/bundled/*")]
    for name in ["llvm", *(re.match(r"\s*([a-z]+)", line)[1] for line in carried)]:
        assert any(licence.startswith(name) for licence in licences), name


def test_the_module_exports_its_entry_point_alone(home, module):
    listing = run("nm", "--dynamic", "--defined-only", "--just-symbols", module, folder=home)
    assert listing.split() == ["PyInit__core"]


USES = {
    "pullback": """
import pullback.taichi as ti
ti.init()
x, loss = (ti.field(ti.f32, (), needs_grad=True) for _ in range(2))
@ti.kernel
def cube():
    loss[None] = x[None] ** 3
x[None] = 2
with ti.ad.Tape(loss):
    cube()
print(x.grad[None])
""",
    "torch": "import torch; print(torch.func.grad(lambda x: x**3)(torch.tensor(2.0)).item())",
    "jax": "import jax; print(jax.jit(jax.grad(lambda x: x**3))(2.0))",
}


@pytest.mark.parametrize("order", [("pullback", "torch", "jax"), ("jax", "torch", "pullback")], ids="-".join)
def test_it_works_beside_pytorch_and_jax(home, module, order):
    script = [
        # Last on the path, so that it lends PyTorch and JAX and hides nothing.
        f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})",
        *(USES[name] for name in order * 2),
        "import pullback.torch as pt; print(pt.pad(torch.ones(10**6), (0, 2), 'replicate').sum().item())",
        "print(sys.modules['pullback._core'].__file__)",
        "print(len({line.split(maxsplit=5)[5] for line in open('/proc/self/maps') if 'libgomp' in line}))",
    ]
    (home / "together.py").write_text("\n".join(script))
    output = run("venv/bin/python", "-I", "together.py", folder=home)
    assert output.splitlines() == ["12.0"] * 6 + ["1000002.0", str(module), "1"]


def run_on_cuda(home: Path, driver: Path) -> subprocess.CompletedProcess[str]:
    """A taped kernel, and then the number of kernels that the simulated driver has run."""
    script = USES["pullback"].replace("ti.init()", "ti.init(arch=ti.cuda)")
    script += f"import ctypes; print(ctypes.CDLL({str(SIMULATED_DRIVER)!r}).pullbackSimulatorGet(b'kernels_run'))"
    (home / "on_cuda.py").write_text(script)
    environment = os.environ | {"PULLBACK_CUDA_DRIVER": str(driver)}
    command = "venv/bin/python", "-I", "on_cuda.py"
    done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done


def test_it_runs_a_taped_kernel_on_the_simulated_driver(home: Path) -> None:
    done = run_on_cuda(home, SIMULATED_DRIVER)
    gradient, kernels = done.stdout.split()
    assert gradient == "12.0" and int(kernels) > 0
    assert "on the CPU" not in done.stderr


def test_without_a_driver_it_runs_on_the_cpu_and_says_why(home: Path) -> None:
    done = run_on_cuda(home, home / "absent.so")
    assert done.stdout.split() == ["12.0", "0"]
    assert re.search(r"on the CPU, since NVIDIA's driver cannot be loaded \(.*absent\.so", done.stderr)


def test_it_neither_carries_nor_links_a_driver(wheel: Path, home: Path, module: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if "libcuda" in name] == []
        assert [name for name in archive.namelist() if b"pullbackSimulator" in archive.read(name)] == []
    assert "libcuda" not in run("ldd", module, folder=home)
    needed = run("nm", "--dynamic", "--undefined-only", "--just-symbols", module, folder=home).split()
    assert [name for name in needed if re.match("cu(da)?[A-Z]", name)] == []


def test_a_type_checker_sees_its_types(home):
    program = (
        "import pullback\nimport pullback.taichi as ti\nreveal_type(pullback.thread_count())\nreveal_type(ti.sync)"
    )
    output = run(sys.executable, "-m", "mypy", "--python-executable", "venv/bin/python", "-c", program, folder=home)
    assert re.findall(r'Revealed type is "(?:builtins\.)?(.*)"', output) == ["int", "def ()"]
