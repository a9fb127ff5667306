"""Python's operators as functions, and the `ti.` functions, where Taichi keeps them."""

# ruff: noqa: F401
import typing as _typing
from operator import add, floordiv, mod, mul, neg, sub, truediv
from operator import and_ as bit_and
from operator import eq as cmp_eq
from operator import ge as cmp_ge
from operator import gt as cmp_gt
from operator import invert as bit_not
from operator import le as cmp_le
from operator import lshift as bit_shl
from operator import lt as cmp_lt
from operator import ne as cmp_ne
from operator import or_ as bit_or
from operator import rshift as bit_sar
from operator import xor as bit_xor

from pullback.taichi import _inner_modules
from pullback.taichi._values._intrinsics import logical_not


def logical_and(a: _typing.Any, b: _typing.Any) -> _typing.Any:
    return logical_not(logical_not(a) | logical_not(b))


def logical_or(a: _typing.Any, b: _typing.Any) -> _typing.Any:
    return logical_not(logical_not(a) & logical_not(b))


def __getattr__(name: str) -> _typing.Any:
    return _inner_modules.find(__name__, name)
