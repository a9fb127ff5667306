"""Taichi's inner modules, such as `taichi.lang.matrix`. Programs import from them what Pullback keeps elsewhere."""

from __future__ import annotations

import importlib
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any

from pullback.taichi._base import _errors

_PACKAGE = "pullback.taichi"
# By package and then by module, its names. Each module also gives those of its package and of `ti`, since Taichi's
# modules import from one another, and editors suggest any of them.
_MODULES = {
    "": {
        "_funcs": "eig polar_decompose randn solve svd sym_eig",
        "_snode": "FieldsBuilder",
        "aot": "Module export export_as",
        "experimental": "real_func",
        "graph": "Arg ArgKind Graph GraphBuilder",
    },
    "_lib.core": {"taichi_python": "Arch DataType"},
    "_snode": {"fields_builder": "FieldsBuilder", "snode_tree": "SNodeTree"},
    "ad": {"_ad": "FwdMode Tape clear_all_gradients grad_for grad_replaced no_grad"},
    "algorithms": {"_algorithms": "PrefixSumExecutor parallel_sort"},
    "lang": {
        "_ndarray": "Ndarray ScalarNdarray",
        "_ndrange": "ndrange",
        "_texture": "Texture",
        "any_array": "AnyArray",
        "argpack": "ArgPack ArgPackType",
        "expr": "Expr",
        "field": "BitpackedFields Field ScalarField",
        "kernel_impl": "Func Kernel data_oriented func kernel pyfunc real_func",
        "matrix": "Matrix MatrixField MatrixNdarray MatrixType Vector VectorNdarray VectorType",
        "mesh": "Mesh MeshInstance",
        "runtime_ops": "sync",
        "snode": "SNode activate append deactivate get_addr is_active length rescale_index",
        "struct": "Struct StructField StructType dataclass",
    },
    "linalg": {
        "matrixfree_cg": "LinearOperator MatrixFreeBICGSTAB MatrixFreeCG",
        "sparse_cg": "SparseCG",
        "sparse_matrix": "SparseMatrix SparseMatrixBuilder",
        "sparse_solver": "SparseSolver",
    },
    "math": {"_complex": "cconj cdiv cexp cinv clog cmul cpow csqrt", "mathimpl": ""},
    "tools": {
        "image": "imread imresize imshow imwrite",
        "np2ply": "PLYWriter",
        "video": "VideoManager",
        "vtk": "write_vtk",
    },
    "types": {
        "annotations": "Template sparse_matrix_builder template",
        "compound_types": "CompoundType argpack matrix struct vector",
        "ndarray_type": "NdarrayType ndarray",
        "primitive_types": "all_types f16 f32 f64 i8 i16 i32 i64 integer_types real_types ref u1 u8 u16 u32 u64",
        "quant": "fixed float int",
        "texture_type": "rw_texture texture",
        "utils": "is_integral is_real is_signed is_tensor",
    },
}


def find(module: str, name: str) -> Any:
    """What one of Taichi's inner modules would have under `name`."""
    package = module.rpartition(".")[0]
    for home in () if name.startswith("_") else (f"{_PACKAGE}._inner_names", package, _PACKAGE):
        if (found := getattr(importlib.import_module(home), name, None)) is not None:
            return found
    raise _errors.missing_attribute("ti" + module.removeprefix(_PACKAGE), name)


class _InnerModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        return find(self.__name__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """`ti.lang.field` is a function as well as a module."""
        return getattr(sys.modules[_PACKAGE], self.__name__.rpartition(".")[2])(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return list(self.__all__)


def attach(package: str) -> None:
    """Lets `import` and attributes find those of this module, which is being imported."""
    members = vars(sys.modules[package])
    members.setdefault("__path__", [])
    for name, exported in _MODULES[key := package.removeprefix(_PACKAGE).lstrip(".")].items():
        module = sys.modules[f"{package}.{name}"] = _InnerModule(f"{package}.{name}")
        vars(module).update(__all__=exported.split() or members["__all__"], __spec__=ModuleSpec(module.__name__, None))
        members.setdefault(name, module)
        if not key and name in _MODULES:
            attach(module.__name__)
