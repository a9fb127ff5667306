"""The names that libraries import from inside Taichi, and those of features that Pullback leaves out."""

import importlib
import re

import numpy as np
import pytest
import torch
from support import run_python

import pullback
import pullback.taichi as ti
from pullback.taichi import _inner_modules

pytestmark = pytest.mark.usefixtures("interpreter")


def test_every_inner_module_gives_the_names_that_it_lists():
    for package, modules in _inner_modules._MODULES.items():
        for name in modules:
            module = importlib.import_module(".".join(filter(None, ["pullback.taichi", package, name])))
            assert [each for each in module.__all__ if not hasattr(module, each)] == [], module
    with pytest.raises(AttributeError, match=r"ti\.lang\.matrix\.make_matrix"):
        _ = ti.lang.matrix.make_matrix


def test_a_script_imports_from_inner_modules(tmp_path):
    (tmp_path / "script.py").write_text(
        """
from taichi.types.primitive_types import f32, real_types
from taichi._lib.core.taichi_python import DataType
from taichi._snode.snode_tree import SNodeTree
from taichi.lang.field import ScalarField
from taichi.lang.impl import grouped, get_runtime
from taichi.lang.kernel_impl import Kernel
from taichi.lang.ops import sqrt, logical_or, bit_shl
from taichi.lang.struct import *
from taichi.math.mathimpl import clamp
from taichi.tools.image import imwrite
import taichi.lang.matrix
from taichi import *

assert get_runtime().prog is None and taichi.cfg is None and not lang.impl.default_cfg().debug
init(random_seed=3)
assert get_runtime().prog is not None and taichi.cfg.random_seed == 3
x = lang.field(f32, 2)

@kernel
def fill(n: int):
    for index in grouped(x):
        x[index] = clamp(sqrt(bit_shl(n, 2 * index.x)), 0, 5) + logical_or(n, 0)

fill(9)
assert x.to_numpy().tolist() == [4, 6] and f32 in real_types and type(f32) is DataType and svd is taichi.svd
assert isinstance(x, ScalarField) and isinstance(fill, Kernel) and isinstance(FieldsBuilder().finalize(), SNodeTree)
assert isinstance(types.struct(a=f32), StructType) and imwrite is tools.imwrite
try:
    import taichi.lang.nothing
except ModuleNotFoundError as error:
    print(error)
"""
    )
    result = run_python("-m", "pullback.taichi", "script.py", folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "ti.lang.nothing" in result.stdout


def test_type_tests_tell_values_and_containers_apart():
    matrix, pair = ti.lang.matrix, ti.types.struct(at=ti.math.vec2, count=int)
    things = {
        "scalars": ti.field(float, 1),
        "vectors": ti.Vector.field(2, float, 1),
        "structs": pair.field(1),
        "array": ti.Vector.ndarray(2, float, 1),
        "vector type": matrix.VectorType(2, ti.i8),
        "matrix type": matrix.MatrixType(2, 3, 2, ti.f64),
        "struct type": pair,
        "annotation": ti.types.ndarray(),
    }
    expected = {
        ti.Field: ["scalars", "vectors", "structs"],
        ti.MatrixField: ["vectors"],
        ti.Ndarray: ["array"],
        matrix.VectorType: ["vector type"],
        matrix.MatrixType: ["vector type", "matrix type"],
        ti.types.compound_types.CompoundType: ["vector type", "matrix type", "struct type"],
        ti.types.ndarray: ["annotation"],
    }
    assert {kind: [key for key, each in things.items() if isinstance(each, kind)] for kind in expected} == expected
    assert things["matrix type"] == ti.types.matrix(2, 3, ti.f64)
    assert (pair.members["count"], pair.members["at"].dtype) == (ti.i32, ti.f32)
    assert things["structs"].field_dict == {"at": things["structs"].at, "count": things["structs"].count}

    @ti.kernel
    def kinds(n: int) -> ti.math.ivec3:
        return [isinstance(value, ti.lang.expr.Expr) for value in (n, ti.Vector([n]), 3)]

    assert kinds(0).to_list() == [1, 1, 0]


def test_types_convert_to_and_from_those_of_other_libraries():
    util = ti.lang.util
    assert (util.to_taichi_type(torch.int16), util.to_pytorch_type(ti.u1)) == (ti.i16, torch.bool)
    assert (util.cook_dtype(float), ti._lib.core.data_type_size(ti.u16)) == (ti.f32, 2)
    assert ti.cfg.arch.name in ("x64", "arm64")
    with pytest.raises(TypeError, match="only inside a kernel"):
        util.taichi_scope(len)([])


def test_the_log_follows_its_level(capsys):
    ti.init(log_level=ti.WARN)
    ti._logging.info("hidden")
    ti._logging.warn("step {}", 3)
    assert capsys.readouterr().err == "[warn] step 3\n"
    assert not ti.is_logging_effective(ti.INFO)


def test_the_profiler_reports_memory_and_compilation(capsys):
    kept = ti.Vector.field(3, ti.f64, 10, name="wind"), ti.field(ti.u8, 7, name="mask")
    ti.profiler.print_memory_profiler_info()
    ti.profiler.clear_scoped_profiler_info()
    ti.profiler.print_scoped_profiler_info()
    assert (
        capsys.readouterr().out.split()[2:]
        == f"240 {kept[0]!r} 7 mask 247 all dense fields 0.000 s compiling kernels".split()
    )


def launch_with(annotation):
    @ti.kernel
    def sample(source: annotation):
        pass

    return lambda: sample(np.zeros(1))


@pytest.mark.parametrize(
    ("name", "use", "message"),
    [
        (lambda: ti.types.quant.int(3, False), ti.field, "quantised types (ti.types.quant.int)"),
        (lambda: ti.types.vector(2, ti.types.quant.fixed(bits=5)), lambda it: it.field(1), "(ti.types.quant.fixed)"),
        (lambda: ti.BitpackedFields, lambda it: it(max_num_bits=32), "quantised types (ti.BitpackedFields)"),
        (lambda: launch_with(ti.types.rw_texture(2, fmt=ti.Format.rgba8)), lambda it: it(), "(ti.types.rw_texture)"),
        (lambda: ti.Texture, lambda it: it(ti.Format.r32f, (2, 2)), "textures (ti.Texture); use a field"),
        (lambda: ti.Mesh.load_meta, lambda it: it("bunny.json"), "meshes (ti.Mesh)"),
        (lambda: ti.aot.Module, lambda it: it(ti.vulkan), "ahead-of-time modules and graphs (ti.aot.Module)"),
        (lambda: ti.graph.Arg(ti.graph.ArgKind.SCALAR, "n", int), lambda _: ti.graph.GraphBuilder(), "GraphBuilder"),
    ],
)
def test_only_the_use_of_what_is_left_out_is_refused(name, use, message):
    named = name()
    assert {named: 1}[named] == 1
    with pytest.raises(pullback.Unsupported, match=re.escape(message)):
        use(named)
