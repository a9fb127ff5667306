"""Lengths of arrays, in a kernel that is compiled for many shapes.

In a kernel for one shape, `a.shape[0]` is an `int` and Python computes with it. Here it is a `Symbol`, which behaves as
that `int` but records what is computed from it. Python repeats those steps for each new shape and hands the kernel the
results, so both forms get the same values. Whatever needs the number itself, as `ti.static(range(n))` does, *fixes*
it: the code then serves only the shapes for which that number comes out the same.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class Formulas:
    """The numbers that one translation computes from lengths. Each has a slot, and the lengths have the first."""

    def __init__(self, lengths: Sequence[int], fixed: Iterable[int]) -> None:
        self.lengths = tuple(lengths)
        # What each slot held during the translation.
        self.examples: list[Any] = list(lengths)
        self.fixed = set(fixed)
        self.is_recording = False
        self._fixed_lengths: list[int] = []
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self._slots: dict[object, int] = {}

    def _slot_for(self, key: object, example: Any) -> int:
        if key not in self._slots:
            self._slots[key] = len(self.examples)
            self.examples.append(example)
        return self._slots[key]

    def record(self, function: Callable[..., Any], operands: Sequence[Any], result: Any) -> Symbol:
        slots = tuple(
            operand._slot if is_open(operand) else self._slot_for((type(plain), repr(plain)), plain)
            for operand, plain in zip(operands, map(example, operands), strict=True)
        )
        if (function, slots) not in self._slots:
            self._steps.append((len(self.examples), function, slots))
        return Symbol(self, self._slot_for((function, slots), result))

    def __enter__(self) -> None:
        self.is_recording = True

    def __exit__(self, *exception: object) -> None:
        self.is_recording = False
        self._fixed_lengths = [slot for slot in range(len(self.lengths)) if slot in self.fixed]
        self._slots.clear()

    def evaluate(self, lengths: tuple[int, ...]) -> list[Any] | None:
        """What the slots hold for other lengths, or None if those would translate to other code."""
        examples, fixed = self.examples, self.fixed
        for slot in self._fixed_lengths:
            if lengths[slot] != examples[slot]:
                return None
        values = examples.copy()
        values[: len(lengths)] = lengths
        for slot, function, operands in self._steps:
            try:
                value = values[slot] = function(*map(values.__getitem__, operands))
            except Exception:
                # A translation for these lengths raises it again, and shows the line.
                return None
            # Compared as text, since NaN is not equal to itself.
            if type(value) is not type(examples[slot]) or (slot in fixed and repr(value) != repr(examples[slot])):
                return None
        return values


class Symbol:
    """A Python number that follows from lengths."""

    __slots__ = ("_formulas", "_slot")
    # Makes NumPy defer to the reflected operators.
    __array_ufunc__ = None

    def __init__(self, formulas: Formulas, slot: int) -> None:
        self._formulas, self._slot = formulas, slot

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` answers as for the number. A subclass of `int` would let C code read it unseen."""
        return type(example(self))

    def __bool__(self) -> bool:
        return bool(fix(compute(bool, self)))

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(example(self), name)
        fix(self)
        return attribute


def example(value: Any) -> Any:
    """What a number is in this translation. The code must not depend on it."""
    return value._formulas.examples[value._slot] if type(value) is Symbol else value


def is_open(value: object) -> bool:
    """Whether it is a number that can differ between the launches of the kernel being translated."""
    return type(value) is Symbol and value._formulas.is_recording and value._slot not in value._formulas.fixed


def fix(value: Any) -> Any:
    """The plain number, which the code may depend on from now on. Anything else is given back."""
    if is_open(value):
        value._formulas.fixed.add(value._slot)
    return example(value)


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Calls a pure function of numbers. The result is a symbol if an operand is one and it is a number."""
    if Symbol not in map(type, operands):
        return function(*operands)
    symbols = list(filter(is_open, operands))
    try:
        result = function(*map(example, operands))
        if symbols and isinstance(result, NUMBERS):
            formulas, symbols = symbols[0]._formulas, []
            return formulas.record(function, operands, result)
        return result
    finally:
        for symbol in symbols:
            fix(symbol)


class Operand:
    """A value of a kernel, whose own operators deal with symbols."""

    __slots__ = ()


def _define_binary(name: str, function: Callable[..., Any], reflected: bool) -> None:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Operand):
            return NotImplemented
        if not isinstance(other, NUMBERS):
            return function(other, fix(self)) if reflected else function(fix(self), other)
        return compute(function, other, self) if reflected else compute(function, self, other)

    setattr(Symbol, f"__{name}__", method)


def _define_unary(name: str, function: Callable[..., Any], fixes: bool) -> None:
    def method(self: Symbol, *options: Any) -> Any:
        return function(fix(self), *options) if fixes else compute(function, self, *options)

    setattr(Symbol, f"__{name}__", method)


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift divmod".split():
    _function = getattr(operator, f"__{_name}__", divmod)
    _define_binary(_name, _function, reflected=False)
    _define_binary("r" + _name, _function, reflected=True)
for _name in "eq ne lt le gt ge".split():
    _define_binary(_name, getattr(operator, _name), reflected=False)
for _function in (operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil, math.trunc):
    _define_unary(_function.__name__, _function, fixes=False)
for _function in (operator.index, int, float, hash, str, repr, format):
    _define_unary(_function.__name__, _function, fixes=True)
