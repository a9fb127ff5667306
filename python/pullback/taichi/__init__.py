"""Taichi's language on Pullback's compiler: `import pullback.taichi as ti`."""

import typing as _typing

from pullback._core import Error as TaichiRuntimeError
from pullback._core import OutOfRange as TaichiAssertionError
from pullback.taichi import _errors, ad, types
from pullback.taichi._annotations import Template as template
from pullback.taichi._arrays import MatrixNdarray, Ndarray, ScalarNdarray, VectorNdarray, ndarray
from pullback.taichi._decompositions import polar_decompose
from pullback.taichi._dtypes import f32, f64, i8, i16, i32, i64, u1, u8, u16, u32, u64
from pullback.taichi._errors import TaichiCompilationError, TaichiNameError, TaichiSyntaxError, TaichiTypeError
from pullback.taichi._field import Field, MatrixField, ScalarField
from pullback.taichi._function import func
from pullback.taichi._functions import (
    abs,
    acos,
    asin,
    atan2,
    atomic_add,
    atomic_and,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_sub,
    atomic_xor,
    cast,
    ceil,
    cos,
    exp,
    floor,
    log,
    max,
    min,
    pow,
    randn,
    random,
    round,
    rsqrt,
    select,
    sin,
    sqrt,
    tan,
    tanh,
)
from pullback.taichi._kernel import data_oriented, kernel
from pullback.taichi._layout import axes, field, root
from pullback.taichi._loops import grouped, loop_config, ndrange, static, static_assert
from pullback.taichi._matrix import Matrix, Vector
from pullback.taichi._setup import Arch as _Arch
from pullback.taichi._setup import init, reset, sync

cpu = x64 = arm64 = _Arch.cpu
cuda, vulkan, metal, opengl, amdgpu = _Arch.cuda, _Arch.vulkan, _Arch.metal, _Arch.opengl, _Arch.amdgpu
gpu = [cuda, vulkan, metal, opengl, amdgpu]

float32, float64 = f32, f64
int8, int16, int32, int64 = i8, i16, i32, i64
uint1, uint8, uint16, uint32, uint64 = u1, u8, u16, u32, u64

i, j, k, l = axes(0), axes(1), axes(2), axes(3)  # noqa: E741
ij, ik, il, jk, jl, kl = i + j, i + k, i + l, j + k, j + l, k + l
ijk, ijl, ikl, jkl, ijkl = ij + k, ij + l, ik + l, jk + l, ij + kl


def __getattr__(name: str) -> _typing.NoReturn:
    raise _errors.missing_attribute("ti", name)
