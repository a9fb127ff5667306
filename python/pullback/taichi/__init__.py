"""Taichi's language on Pullback's compiler: `import pullback.taichi as ti`."""

import importlib as _importlib
import typing as _typing

from pullback._core import Error as TaichiRuntimeError
from pullback._core import FailedAssertion as TaichiAssertionError
from pullback.taichi import _inner_modules, ad, pickling, types
from pullback.taichi._base import _errors, _state
from pullback.taichi._base._errors import TaichiCompilationError, TaichiNameError, TaichiSyntaxError, TaichiTypeError
from pullback.taichi._base._out_of_scope import (
    BitpackedFields,
    DeviceCapability,
    Format,
    Mesh,
    MeshInstance,
    Texture,
    get_addr,
    mesh_local,
    mesh_patch_idx,
)
from pullback.taichi._custom_gradients import stop_grad
from pullback.taichi._devices import Arch as _Arch
from pullback.taichi._fields._creation import Layout, field
from pullback.taichi._fields._field import MatrixField, ScalarField
from pullback.taichi._fields._layout import FieldsBuilder, SNode, axes, root
from pullback.taichi._fields._ndarray import MatrixNdarray, Ndarray, ScalarNdarray, VectorNdarray, ndarray
from pullback.taichi._fields._sparse import (
    activate,
    append,
    deactivate,
    deactivate_all_snodes,
    is_active,
    length,
    no_activate,
    rescale_index,
)
from pullback.taichi._fields._struct_field import StructField
from pullback.taichi._fields._type_tests import Field
from pullback.taichi._kernels._func import func, pyfunc, real_func
from pullback.taichi._kernels._ignored_hints import assume_in_range, block_local, cache_read_only
from pullback.taichi._kernels._kernel import data_oriented, kernel
from pullback.taichi._kernels._loops import grouped, loop_config, ndrange, static, static_assert, static_print
from pullback.taichi._logging import CRITICAL, DEBUG, ERROR, INFO, TRACE, WARN, is_logging_effective, set_logging_level
from pullback.taichi._setup import init, reset, sync
from pullback.taichi._values._annotations import Template as template
from pullback.taichi._values._annotations import dataclass
from pullback.taichi._values._argument_packs import ArgPack
from pullback.taichi._values._dtypes import f16, f32, f64, i8, i16, i32, i64, u1, u8, u16, u32, u64
from pullback.taichi._values._intrinsics import (
    abs,
    acos,
    asin,
    atan2,
    atomic_add,
    atomic_and,
    atomic_max,
    atomic_min,
    atomic_mul,
    atomic_or,
    atomic_sub,
    atomic_xor,
    bit_cast,
    bit_shr,
    cast,
    ceil,
    cos,
    exp,
    floor,
    frexp,
    log,
    max,
    min,
    one,
    pow,
    randn,
    random,
    raw_div,
    raw_mod,
    round,
    rsqrt,
    select,
    sin,
    sqrt,
    tan,
    tanh,
    zero,
)
from pullback.taichi._values._matrix import Matrix, Vector
from pullback.taichi._values._structs import Struct
from pullback.taichi.ad import clear_all_gradients
from pullback.taichi.types import (
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    ref,
    sparse_matrix_builder,
    uint1,
    uint8,
    uint16,
    uint32,
    uint64,
)

# The version of Taichi whose language this is.
__version__ = (1, 7, 4)

cpu, x64, x86_64, arm64 = _Arch.cpu, _Arch.x64, _Arch.x64, _Arch.arm64
cuda, vulkan, metal, opengl, amdgpu = _Arch.cuda, _Arch.vulkan, _Arch.metal, _Arch.opengl, _Arch.amdgpu
gles, dx11, dx12 = _Arch.gles, _Arch.dx11, _Arch.dx12
gpu = [cuda, vulkan, metal, opengl, amdgpu]

i, j, k, l = axes(0), axes(1), axes(2), axes(3)  # noqa: E741
ij, ik, il, jk, jl, kl = i + j, i + k, i + l, j + k, j + l, k + l
ijk, ijl, ikl, jkl, ijkl = ij + k, ij + l, ik + l, jk + l, ij + kl

# Imported at their first use, so that importing the package stays quick.
_SUBMODULES = ("_lib", "algorithms", "lang", "linalg", "math", "profiler", "simt", "sparse", "tools", "ui")
_LAZY = {
    **dict.fromkeys(("eig", "polar_decompose", "solve", "svd", "sym_eig"), "_values._decompositions"),
    "GUI": "_display._gui",
    "global_thread_idx": "simt.block",
    "hex_to_rgb": "_display._images",
    "rgb_to_hex": "_display._images",
    "TaichiRuntimeTypeError": "lang.exception",
    "extension": "lang.misc",
}
_inner_modules.attach(__name__)


def __getattr__(name: str) -> _typing.Any:
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    if name == "cfg":
        return _state.context_if_any() and __getattr__("lang").impl.current_cfg()
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY:
        raise _errors.missing_attribute("ti", name, __dir__())
    globals()[name] = getattr(_importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_SUBMODULES, *_LAZY})
