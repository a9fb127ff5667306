"""Scalar types to and from those of NumPy and PyTorch, and questions about values and scope."""

import functools as _functools
import importlib.util as _importlib
import typing as _typing

import numpy as _np
import numpy.typing as _npt

from pullback.taichi import _inner_modules
from pullback.taichi._base import _state
from pullback.taichi._values import _dtypes, _matrix, _structs

cook_dtype = _dtypes.resolve


def has_pytorch() -> bool:
    return _importlib.find_spec("torch") is not None


def has_paddle() -> bool:
    return False


def in_taichi_scope() -> bool:
    return _state.current.build is not None


def in_python_scope() -> bool:
    return not in_taichi_scope()


def _only(in_kernel: bool, function: _typing.Callable[..., _typing.Any]) -> _typing.Callable[..., _typing.Any]:
    @_functools.wraps(function)
    def checked(*args: _typing.Any, **kwargs: _typing.Any) -> _typing.Any:
        if in_taichi_scope() != in_kernel:
            raise TypeError(f"{function.__name__} can be called only {'inside' if in_kernel else 'outside'} a kernel")
        return function(*args, **kwargs)

    return checked


def taichi_scope(func: _typing.Callable[..., _typing.Any]) -> _typing.Callable[..., _typing.Any]:
    """Refuses calls from outside a kernel."""
    return _only(True, func)


def python_scope(func: _typing.Callable[..., _typing.Any]) -> _typing.Callable[..., _typing.Any]:
    """Refuses calls from inside one."""
    return _only(False, func)


def is_matrix_class(rhs: object) -> bool:
    return isinstance(rhs, _matrix.Matrix)


def is_taichi_class(rhs: object) -> bool:
    return isinstance(rhs, _matrix.Matrix | _structs.Struct)


def to_pytorch_type(dt: object) -> _typing.Any:
    import torch

    return getattr(torch, _np.dtype(to_numpy_type(dt)).name)


def to_numpy_type(dt: object) -> type[_np.generic]:
    return _dtypes.resolve(dt)._numpy


def to_taichi_type(dt: _dtypes.DataType | _npt.DTypeLike) -> _dtypes.DataType:
    if type(dt).__module__ == "torch":
        dt = str(dt).removeprefix("torch.")
    found = dt if isinstance(dt, _dtypes.DataType) else _dtypes.BY_NUMPY.get(_np.dtype(dt))
    if found is None:
        raise TypeError(f"dt is {dt!r} but must be bool, an integer type, float16, float32 or float64")
    return found


def __getattr__(name: str) -> _typing.Any:
    return _inner_modules.find(__name__, name)
