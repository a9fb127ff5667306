"""What Python's operators mean in a kernel."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from pullback.taichi._base import _lengths, _state
from pullback.taichi._fields._struct_field import FIELDS
from pullback.taichi._kernels import _printing
from pullback.taichi._values import _intrinsics, _matrix, _scalars
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._scalars import Expr, lower
from pullback.taichi._values._structs import Struct, merge

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Invert: operator.invert,
    ast.Not: lambda value: _intrinsics.logical_not(value) if is_run_time(value) else _negation(value),
}


def _negation(value: Any) -> Any:
    return _lengths.compute(operator.not_, value)


def _quotient(a: Any, b: Any) -> Any:
    return a / b if b != 0 else _scalars.binary("div", a, b)


def _floor_quotient(a: Any, b: Any) -> Any:
    return a // b if b != 0 or isinstance(a + b, float) else 0


def _remainder(a: Any, b: Any) -> Any:
    return a % b if b != 0 or isinstance(a + b, float) else a


# For a length of zero these give what a kernel's own division does, so an empty array needs no code of its own.
_DIVISIONS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Div: _quotient,
    ast.FloorDiv: _floor_quotient,
    ast.Mod: _remainder,
}


# In debug mode these warn when an integer overflows.
_MAY_WRAP: dict[type[ast.AST], str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.LShift: "shl"}


def _is_numeric(value: object) -> bool:
    return isinstance(value, Matrix) or _scalars.is_scalar(value)


def is_run_time(value: object) -> bool:
    return isinstance(value, (Expr, Matrix))


def lazy_choice(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """Evaluates only the arm that a run-time scalar condition picks."""
    build = _state.build()

    def lowered(value: Any) -> Any:
        return merge(lambda scalar, _: Expr(lower(scalar)), value, value)

    with build.run_time_control():
        build.builder.begin_if(lower(condition))
        from_first = lowered(first())
        build.builder.begin_else()
        from_second = lowered(second())
    pairs: list[tuple[Expr, Expr]] = []

    def collect(a: Expr, b: Expr) -> int:
        pairs.append((a, b))
        return 0

    merge(collect, from_first, from_second)
    results = iter(build.builder.end_if([a.value for a, _ in pairs], [b.value for _, b in pairs]))
    return merge(lambda *_: Expr(next(results)), from_first, from_second)


def logical(is_and: bool, left: Any, right: Callable[[], Any]) -> Any:
    """`and` and `or`. On scalars they short-circuit and give an operand; on vectors, the truth of each entry."""
    if isinstance(left, Matrix):
        result = _intrinsics.select(left, right(), left) if is_and else _intrinsics.select(left, left, right())
    elif isinstance(left, Expr):
        result = lazy_choice(left, right, lambda: left) if is_and else lazy_choice(left, lambda: left, right)
    else:
        result = right() if bool(left) == is_and else left
        if not _scalars.is_scalar(left) or _state.build().static_depth:
            return result
    return _matrix.elementwise(_scalars.truth, result) if isinstance(result, Matrix) else result


def _checked(op: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Expr) or isinstance(b, Expr)):
        return _scalars.binary(op, a, b)
    return Expr(_state.builder().checked_binary(op, lower(a), lower(b)))


def _equal(a: Any, b: Any) -> Any:
    same = _matrix.as_tensor(a) == _matrix.as_tensor(b)
    return same.all() if isinstance(same, Matrix) else same


def _contains(container: Any, item: Any) -> Any:
    if not _printing.holds_run_time_value([item, container]):
        return item in container
    return functools.reduce(operator.or_, (_equal(item, member) for member in container), False)


def unary(op: ast.unaryop, operand: Any) -> Any:
    return _OPERATORS[type(op)](operand)


def binary(op: ast.AST, left: Any, right: Any) -> Any:
    if isinstance(op, (ast.In, ast.NotIn)):
        found = _contains(right, left)
        return found if isinstance(op, ast.In) else _OPERATORS[ast.Not](found)
    if is_run_time(left) or is_run_time(right):
        left, right = _matrix.as_tensor(left), _matrix.as_tensor(right)
        for operand in (left, right):
            if isinstance(operand, FIELDS):
                raise TypeError(f"{operand!r} is a whole field; index it, with [None] if it has no axes")
            if isinstance(operand, Struct):
                raise TypeError("a struct has no arithmetic; use its members")
        if type(op) in _MAY_WRAP and _state.context().debug and all(map(_is_numeric, (left, right))):
            return _matrix.elementwise(functools.partial(_checked, _MAY_WRAP[type(op)]), left, right)
    elif type(op) in _DIVISIONS and _lengths.is_open(right) and _scalars.is_scalar(left) and _state.build().doubts:
        return _lengths.compute(_DIVISIONS[type(op)], left, right)
    try:
        return _OPERATORS[type(op)](left, right)
    except ZeroDivisionError:
        # An array's length is a constant here, and the code may never run for this one.
        if not _state.build().doubts:
            raise
        return _OPERATORS[type(op)](Expr(lower(left)), right)
