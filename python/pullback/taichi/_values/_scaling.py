"""Ways to keep squares and products in range, in a function and in its derivative. They change no other result."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from pullback._core import Type
from pullback.taichi._base import _state
from pullback.taichi._values import _scalars
from pullback.taichi._values._scalars import Expr, binary

_FORMATS: dict[Type, tuple[Type, np.finfo[Any]]] = {
    Type.f16: (Type.i16, np.finfo(np.float16)),
    Type.f32: (Type.i32, np.finfo(np.float32)),
    Type.f64: (Type.i64, np.finfo(np.float64)),
}


def unit_scale(values: Iterable[Any]) -> Any:
    """The power of two that brings the largest of `values` near 1. It is 1 unless they are run-time floats."""
    values = _scalars.unify(list(values))
    if not isinstance(values[0], Expr) or values[0].value.type not in _FORMATS:
        return 1
    builder, real = _state.builder(), values[0].value.type
    word, limits = _FORMATS[real]
    bias = int(limits.maxexp) - 1

    def bits_of(exponent: int) -> Expr:
        return Expr(builder.constant(word, (exponent + bias) << int(limits.nmant)))

    exponents = [binary("and", Expr(builder.bit_cast(value.value, word)), bits_of(bias + 1)) for value in values]
    largest = binary("min", functools.reduce(functools.partial(binary, "max"), exponents), bits_of(bias - 1))
    return Expr(builder.bit_cast(binary("sub", bits_of(bias), largest).value, real))


def split_reciprocal(value: Any) -> tuple[Any, Any]:
    """1 / value as a constant, and a factor of exactly 1 with the derivative. The slope -1 / value**2 never arises."""
    reciprocal = binary("div", 1, value)
    if not isinstance(value, Expr):
        return reciprocal, 1
    builder = _state.builder()
    constant = Expr(builder.detach(reciprocal.value))
    return constant, binary(
        "div", 1, binary("graft", Expr(builder.constant(value.value.type, 1)), binary("mul", value, constant))
    )
