"""The names that Taichi has only in its inner modules."""

import builtins as _builtins
import typing as _typing

from pullback.taichi._base import _out_of_scope
from pullback.taichi._base._out_of_scope import Arg, ArgKind, Graph, GraphBuilder, Module, export, export_as
from pullback.taichi._fields._layout import FieldsBuilder as SNodeTree
from pullback.taichi._kernels._func import Func
from pullback.taichi._kernels._kernel import Kernel
from pullback.taichi._kernels._printing import holds_run_time_value as _holds_run_time_value
from pullback.taichi._kernels._stand_ins import _StandIn as AnyArray
from pullback.taichi._values import _dtypes, _intrinsics, _matrix, _scalars
from pullback.taichi._values._annotations import CompoundType, MatrixType, NdarrayType, StructType, Template, VectorType
from pullback.taichi._values._argument_packs import ArgPackType
from pullback.taichi.math import clz, popcnt

_SCALAR_TYPES = list(_dtypes.BY_NUMPY.values())
real_types = [*(dtype for dtype in _SCALAR_TYPES if _dtypes.is_float(dtype._core)), _builtins.float]
integer_types = [*(dtype for dtype in _SCALAR_TYPES if dtype not in real_types), _builtins.int, bool]
all_types = real_types + integer_types
real_type_ids, integer_type_ids, type_ids = (list(map(id, each)) for each in (real_types, integer_types, all_types))

fixed, float, int = (
    _out_of_scope.maker(f"ti.types.quant.{name}", _out_of_scope.QUANTISED) for name in ("fixed", "float", "int")
)


class _RunTime(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _scalars.Expr | _matrix.Matrix) and _holds_run_time_value(value)

    def __call__(cls, value: _typing.Any, *, dtype: object = None) -> _typing.Any:
        value = value if dtype is None else _intrinsics.cast(value, dtype)
        return _matrix.elementwise(lambda scalar: _scalars.Expr(_scalars.lower(scalar)), value)


class Expr(metaclass=_RunTime):
    """A scalar, vector or matrix that is known only when the kernel runs."""


__all__ = [
    "AnyArray", "Arg", "ArgKind", "ArgPackType", "CompoundType", "Func", "Graph", "GraphBuilder", "Kernel",
    "MatrixType", "Module", "NdarrayType", "SNodeTree", "StructType", "Template", "VectorType", "clz", "export",
    "export_as", "popcnt",
]  # fmt: skip
