"""Whole scripts, each in a process of its own."""

import re
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from support import ROOT, run_python

SCRIPT = """\
import sys
import taichi as ti
from taichi.types import vector
from neighbour import FACTOR

ti.init(arch=ti.gpu)
ti.init(arch=ti.cuda)

@ti.kernel
def 缩放(长度: vector(2, int)) -> int:
    # 注释
    if 长度.x > 0:
        return FACTOR * 长度.y
    return 0

if __name__ == "__main__":
    print(缩放([1, 7]), sys.argv[1:])
    sys.exit(3)
"""
SAVED_AS = {
    "plain": SCRIPT.encode(),
    "windows": SCRIPT.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig"),
    "gbk": ("# coding: gbk\n" + SCRIPT).encode("gbk"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_module_runs_a_script_as_python_would(tmp_path, form):
    folder = tmp_path / "布料 scripts"
    folder.mkdir()
    (folder / "script.py").write_bytes(SAVED_AS[form])
    (folder / "neighbour.py").write_text("FACTOR = 6")
    done = run_python("-m", "pullback.taichi", f"{folder.name}/script.py", "--help", "b", folder=tmp_path)
    assert (done.returncode, done.stdout) == (3, "42 ['--help', 'b']\n"), done.stderr
    assert done.stderr.count("Kernels run on") == 1


@pytest.mark.parametrize("form", SAVED_AS)
def test_carets_line_up_however_a_script_is_saved(tmp_path, form):
    name = "长度.y".encode("gbk" if form == "gbk" else "utf-8")
    (tmp_path / "script.py").write_bytes(SAVED_AS[form].replace(name, name + b" + " + name[:-1] + b"z"))
    (tmp_path / "neighbour.py").write_text("FACTOR = 6")
    done = run_python("-m", "pullback.taichi", "script.py", folder=tmp_path)
    assert done.returncode == 1 and "runpy" not in done.stderr
    assert done.stderr.splitlines()[-3:] == [
        f'  File "{tmp_path / "script.py"}", line {14 if form == "gbk" else 13}, in 缩放',
        "    return FACTOR * 长度.y + 长度.z",
        "                             ^^^^^^",
    ]


def test_submodules_import_under_taichis_name(tmp_path):
    (tmp_path / "program.py").write_text("""\
import sys
import taichi.math as tm
import taichi.lang.impl
from taichi.math import *
from taichi._lib import core
from taichi.lang.exception import TaichiSyntaxError
from taichi.examples.patterns import taichi_logo
import pullback.taichi as ti

assert tm is ti.math and vec2 is tm.vec2 and taichi is ti and TaichiSyntaxError is ti.TaichiSyntaxError
assert type(taichi_logo).__module__.startswith("pullback.") and not core.with_cuda()
print(sys.argv[1:])
import taichi.lang.ast
""")
    done = run_python("-m", "pullback.taichi", "-m", "program", "-x", folder=tmp_path)
    assert done.stdout == "['-x']\n", done.stderr
    assert "ModuleNotFoundError: Pullback does not support ti.lang.ast yet" in done.stderr


def test_the_module_names_a_missing_script(tmp_path):
    done = run_python("-m", "pullback.taichi", "missing.py", folder=tmp_path)
    assert done.returncode == 2
    assert "there is no file 'missing.py'" in done.stderr
    assert (
        "there is no module 'no.such'" in run_python("-m", "pullback.taichi", "-m", "no.such", folder=tmp_path).stderr
    )


def test_a_script_gives_the_same_results_as_on_taichi(tmp_path):
    script = shutil.copy(Path(__file__).with_name("portable_script.py"), tmp_path)
    for done in (
        run_python(script, "taichi.npz", folder=tmp_path, TI_SKIP_VERSION_CHECK="ON"),
        run_python("-m", "pullback.taichi", script, "pullback.npz", folder=tmp_path, PULLBACK_RETAIN_GRAD="0"),
    ):
        assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "taichi.npz") as theirs, np.load(tmp_path / "pullback.npz") as ours:
        assert ours.files == theirs.files != []
        for name, expected in theirs.items():
            assert np.isfinite(expected).all() and expected.any()
            tolerance = 1e-15 if name.startswith("exact") else 1e-5
            np.testing.assert_allclose(ours[name], expected, rtol=tolerance, atol=tolerance / 10, err_msg=name)


def test_the_example_moves_towards_the_true_stiffness_and_draws(tmp_path):
    done = run_python(
        "-W", "error", ROOT / "examples/cloth.py", "--iterations", 2, "--output", "a.png", folder=tmp_path
    )
    assert done.returncode == 0, done.stderr
    first, recovered, true = map(float, re.findall(r"\d+\.\d+", done.stdout))
    assert 1.5 * first < recovered < true
    assert matplotlib.image.imread(tmp_path / "a.png").std() > 0.1
