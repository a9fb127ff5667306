"""Numbers with marks."""

import math
import operator
from collections.abc import Callable
from typing import Any

from .run import Fault, Run, Undecided

# A number inherits the marks of its operands. Inside `no_grad`, the elements that it was made from are marks too.
FROM_INPUT = "from an input"
ACTIVE = "from a field with a gradient"
UNMARKED = "active, and through a field whose needs_grad was left out"
STRIPPED = "stripped of its derivative"
OUTSIDE = "from a load outside its field"


def value_of(number: Any) -> float:
    return number.value if isinstance(number, Number) else number


def marks_of(number: Any) -> frozenset[Any]:
    return number.marks if isinstance(number, Number) else frozenset()


def use(number: Any) -> float:
    if OUTSIDE in marks_of(number):
        raise Fault
    return value_of(number)


def hold(number: Any) -> "Number":
    return Number(Run.now.hold(value_of(number)))


def strip(number: Any) -> "Number":
    Run.now.has_stripped |= ACTIVE in marks_of(number)
    return Number(value_of(number), frozenset([STRIPPED] if marks_of(number) & {ACTIVE, STRIPPED} else []))


def hand_over(number: Any) -> None:
    """Python gives `number` to the mode, which may take a plain float for the result of a stripped value."""
    run = Run.now
    if run.has_stripped and not run.in_kernel and run.overwritten is None:
        is_literal = isinstance(number, int) or (type(number) is float and number in run.literals)
        if not is_literal and not isinstance(number, Constant) and FROM_INPUT not in marks_of(number):
            run.allowed.add("plain value after a stripping")


def apply(function: Callable[..., float], *operands: Any) -> "Number":
    marks = frozenset().union(*map(marks_of, operands))
    if ACTIVE in marks and len(operands) > 1:
        for operand in operands:
            hand_over(operand)
    value = function(*map(value_of, operands))
    if abs(value) > 1e3:
        raise Undecided("so large that rounding hides a small step")
    return Number(value, marks)


def _arithmetic(function: Callable[[float, float], float]) -> tuple[Any, Any]:
    def forward(self: "Number", other: Any) -> Any:
        return apply(function, self, other) if isinstance(other, Number | float | int) else NotImplemented

    return forward, lambda self, other: apply(function, other, self)


def _comparison(function: Callable[[float, float], bool]) -> Any:
    return lambda self, other: Run.now.decide(function(use(self), use(other)), self.value - value_of(other))


def _whole(value: float, rounding: Callable[[float], int]) -> int:
    return Run.now.decide(rounding(value), value - round(value))


def larger(a: float, b: float) -> float:
    return a if Run.now.decide(a > b, a - b) else b


class Number:
    __slots__ = ("marks", "value")

    def __init__(self, value: float, marks: frozenset[Any] = frozenset()) -> None:
        self.value, self.marks = value, marks

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - b * _whole(a / b, math.floor))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> "Number":
        return apply(operator.neg, self)

    def __abs__(self) -> "Number":
        return -self if self < 0 else self

    def __int__(self) -> int:
        return _whole(self.value, int)

    def __float__(self) -> float:
        """For formatting. The program's `float` is `strip`."""
        return float(self.value)

    def __format__(self, style: str) -> str:
        return format(self.value, style)


class Constant(Number):
    """What `ti.ad.constant` gave."""

    __slots__ = ()
