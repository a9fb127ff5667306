"""The errors, where Taichi keeps them."""

from pullback._core import Error as TaichiRuntimeError
from pullback._core import FailedAssertion as TaichiAssertionError
from pullback.taichi._base._errors import (
    TaichiCompilationError,
    TaichiIndexError,
    TaichiNameError,
    TaichiSyntaxError,
    TaichiTypeError,
)

# What an argument of the wrong type raises.
TaichiRuntimeTypeError = TypeError

__all__ = [
    "TaichiAssertionError",
    "TaichiCompilationError",
    "TaichiIndexError",
    "TaichiNameError",
    "TaichiRuntimeError",
    "TaichiRuntimeTypeError",
    "TaichiSyntaxError",
    "TaichiTypeError",
]
