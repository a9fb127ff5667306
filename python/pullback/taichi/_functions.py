"""The `ti.` functions. They work on scalars, and elementwise on vectors and matrices, in kernels and in Python."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from pullback.taichi import _dtypes, _scalars, _state
from pullback.taichi._matrix import elementwise
from pullback.taichi._references import require_reference


def _named(name: str, doc: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(op: str, doc: str) -> Callable[[Any], Any]:
    return _named(op, doc, lambda x: elementwise(functools.partial(_scalars.unary, op), x))


def _binary(op: str, doc: str) -> Callable[[Any, Any], Any]:
    return _named(op, doc, lambda a, b: elementwise(functools.partial(_scalars.binary, op), a, b))


def _rounding(op: str, doc: str) -> Callable[..., Any]:
    rounded = _unary(op, doc)
    return _named(op, doc, lambda x, dtype=None: rounded(x) if dtype is None else cast(rounded(x), dtype))


def _extreme(op: str, doc: str) -> Callable[..., Any]:
    return _named(op, doc, lambda first, *rest: functools.reduce(_binary(op, doc), rest, first))


def _atomic(op: str) -> Callable[[Any, Any], Any]:
    doc = f"Applies {op} to the element or local `x` in place, atomically, and gives its old value."
    return _named(f"atomic_{op}", doc, lambda x, y: require_reference(x).update(op, y))


abs = _unary("abs", "The absolute value. Its derivative at zero is zero.")
sqrt = _unary("sqrt", "The square root.")
exp = _unary("exp", "e to the power x.")
log = _unary("log", "The natural logarithm.")
sin = _unary("sin", "The sine, of radians.")
cos = _unary("cos", "The cosine, of radians.")
tan = _unary("tan", "The tangent, of radians.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan2 = _binary("atan2", "The angle of the point (b, a).")
pow = _binary("pow", "a ** b.")
floor = _rounding("floor", "Rounds down. The result is a float unless `dtype` is given.")
ceil = _rounding("ceil", "Rounds up. The result is a float unless `dtype` is given.")
round = _rounding("round", "Rounds halves away from zero. The result is a float unless `dtype` is given.")
min = _extreme("min", "The smallest argument. On a tie, the last one gets the gradient.")
max = _extreme("max", "The largest argument. On a tie, the last one gets the gradient.")
atomic_add = _atomic("add")
atomic_sub = _atomic("sub")
atomic_min = _atomic("min")
atomic_max = _atomic("max")
atomic_and = _atomic("and")
atomic_or = _atomic("or")
atomic_xor = _atomic("xor")

# Their first argument is a place rather than a value.
ATOMICS = (atomic_add, atomic_sub, atomic_min, atomic_max, atomic_and, atomic_or, atomic_xor)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return elementwise(lambda root: _scalars.binary("div", 1, root), sqrt(x))


def cast(obj: Any, dtype: object) -> Any:
    """Converts to `dtype`. Floats become integers by truncation, which ends the chain of gradients."""
    return elementwise(lambda scalar: _scalars.convert(scalar, _dtypes.resolve(dtype)), obj)


def select(cond: Any, x1: Any, x2: Any) -> Any:
    """`x1` where `cond` holds and `x2` elsewhere. Both are evaluated, but only the chosen one gets a gradient."""
    return elementwise(_scalars.select, cond, x1, x2)


def logical_not(x: Any) -> Any:
    return elementwise(lambda scalar: _scalars.unary("not", _scalars.truth(scalar)), x)


def random(dtype: object = float) -> Any:
    """Uniform in [0, 1), or over all values of an integer type. The backward pass sees the same numbers."""
    return _scalars.Expr(_state.builder().random(_dtypes.resolve(dtype)._core))


def randn(dt: object = float) -> Any:
    """A standard normal number."""
    return sqrt(-2 * log(1 - random(dt))) * cos(cast(math.tau, dt) * random(dt))
