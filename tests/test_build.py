"""What the build says when something is missing, and the check that includes point one way."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def test_missing_dependencies_are_named_in_one_command_and_found_once_they_are_there(tmp_path):
    def configure(hidden):
        options = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}={hidden}" for name in ("hwy", "CLI11", "LLVM")]
        return subprocess.run(["cmake", ROOT, "-G", "Ninja", *options], cwd=tmp_path, capture_output=True, text=True)

    refused = configure(hidden="ON")
    assert refused.returncode != 0
    assert " sudo apt-get install libhwy-dev libcli11-dev llvm-19-dev\n" in refused.stderr
    assert "-DPULLBACK_BUILD_COMPILER=OFF" in refused.stderr
    assert configure(hidden="OFF").returncode == 0


TREES = {
    "src/core/a.h includes src/runtime/b.h, but": {"src/core/a.h": '#include "runtime/b.h"', "src/runtime/b.h": ""},
    "which only src/compiler/backends/llvm may do": {"src/runtime/a.cc": "#include <llvm/IR/Module.h>"},
    "which is for tests": {"src/ops/a.cc": '#include "ops/testing/b.h"', "src/ops/testing/b.h": ""},
    "is in no layer": {"src/new/a.cc": ""},
    "these headers depend": {"src/core/a.h": '#include "core/b.h"', "src/core/b.h": '#include "core/a.h"'},
    "these folders depend": {
        "src/ops/x/a.cc": '#include "ops/y/b.h"',
        "src/ops/x/a.h": "",
        "src/ops/y/b.cc": '#include "ops/x/a.h"',
        "src/ops/y/b.h": "",
    },
    "these modules depend": {
        "python/pullback/a.py": "from pullback import b",
        "python/pullback/b.py": "import pullback.a",
    },
    "_base lies below _fields": {"python/pullback/taichi/_base/a.py": "from pullback.taichi._fields import b"},
    "only pullback.torch may need PyTorch": {"python/pullback/a.py": "import torch"},
}


@pytest.mark.parametrize("finding", TREES)
def test_a_dependency_that_points_the_wrong_way_is_found(tmp_path, finding):
    for name, text in TREES[finding].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, ROOT / "scripts/check_layers.py", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert finding in done.stdout
