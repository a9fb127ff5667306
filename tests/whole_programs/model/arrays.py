"""Vectors, NumPy arrays, tensors and fields, as lists of numbers with marks."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .numbers import (
    ACTIVE,
    OUTSIDE,
    UNMARKED,
    Number,
    hand_over,
    hold,
    marks_of,
    strip,
    use,
    value_of,
)
from .run import Fault, Run


def _elementwise(function: Callable[[Any, Any], Any]) -> Any:
    def method(self: "Vector", other: Any) -> "Vector":
        others = other.load_all() if isinstance(other, Vector) else [other] * len(self.cells)
        return self.like([function(a, b) for a, b in zip(self.load_all(), others, strict=True)])

    return method


class Vector:
    def __init__(self, cells: Any) -> None:
        self.cells = list(cells)

    def like(self, cells: list[Any]) -> "Vector":
        return type(self)(cells)

    def __getitem__(self, k: int) -> Any:
        if k >= len(self.cells):
            raise Fault
        return hold(self.cells[k]) if self in Run.now.stopped else self.cells[k]

    def __setitem__(self, k: int, number: Any) -> None:
        self.cells[k] = number

    def load_all(self) -> list[Any]:
        return [self[k] for k in range(len(self.cells))]

    def map(self, function: Callable[[Any], Any]) -> "Vector":
        return self.like([function(number) for number in self.load_all()])

    def hand_over(self) -> None:
        for number in self.load_all():
            hand_over(number)

    __add__, __mul__ = _elementwise(operator.add), _elementwise(operator.mul)

    def sum(self) -> Any:
        return sum(self.load_all())

    def dot(self, other: "Vector") -> Any:
        return (self * other).sum()


class NumPyArray(Vector):
    def __setitem__(self, k: int, number: Any) -> None:
        self.cells[k] = strip(number)

    def __imul__(self, number: Any) -> "NumPyArray":
        self.cells = (self * number).cells
        return self

    def hand_over(self) -> None:
        if Run.now.has_stripped:
            Run.now.allowed.add("plain value after a stripping")


class Tensor(Vector):
    def __init__(self, cells: Any, is_leaf: bool = False) -> None:
        super().__init__(cells)
        self.is_leaf = is_leaf

    def like(self, cells: list[Any]) -> "Tensor":
        return Tensor(map(hold, cells) if Run.now.in_torch_no_grad else cells)

    @staticmethod
    def _receive(number: Any) -> None:
        """Only `differentiable` promises that a number's derivative joins PyTorch's graph."""
        if Run.now.program.mode != "differentiable" and ACTIVE in marks_of(number):
            Run.now.allowed.add("crossing with PyTorch")
            strip(number)

    def __getitem__(self, k: int | slice) -> Any:
        if not isinstance(k, slice):
            return super().__getitem__(k)
        # A view of the whole, which a mode may refuse to mix with its base.
        Run.now.allowed.add("crossing with PyTorch")
        return self

    def __setitem__(self, k: int, number: Any) -> None:
        self._receive(number)
        self.cells[k] = number

    def __imul__(self, number: float) -> "Tensor":
        self.cells = (self * number).cells
        return self

    def sum(self) -> Any:
        """Programs use it where a number belongs, which no mode promises to follow."""
        Run.now.allowed.add("crossing with PyTorch")
        return super().sum()

    def __mul__(self, other: Any) -> Vector:
        self._receive(other)
        return super().__mul__(other)

    def hand_over(self) -> None:
        if Run.now.has_stripped and not self.is_leaf:
            Run.now.allowed.add("plain value after a stripping")

    def tolist(self) -> list[Any]:
        """A tensor may require a gradient and yet hold constants."""
        Run.now.has_stripped = True
        return list(map(strip, self.load_all()))

    def clone(self) -> Vector:
        return self.like(self.cells)

    def detach(self) -> Vector:
        return self.map(hold)

    def flip(self, axis: int) -> Vector:
        return self.like(self.cells[::-1])


class Field(Vector):
    """Also a `ti.ndarray`, and the live view of an element of a vector field."""

    def __init__(self, shape: tuple[int, ...], needs_grad: bool | None) -> None:
        super().__init__([0.0] * math.prod(shape))
        self.shape, self.needs_grad = shape, needs_grad

    def like(self, cells: list[Any]) -> Vector:
        return Vector(cells)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.cells)))

    def _flows(self) -> bool | None:
        program = Run.now.program
        if self.needs_grad is not None:
            return self.needs_grad
        return True if program.infer_grad is None and program.mode == "differentiable" else program.infer_grad

    def _position(self, index: Any) -> int | None:
        if isinstance(index, tuple):
            if not 0 <= index[1] < self.shape[1]:
                Run.now.allowed.add("index off its axis")
            index = index[0] * self.shape[1] + index[1]
        index = index or 0
        return index if 0 <= index < len(self.cells) else None

    def __getitem__(self, index: Any) -> Any:
        run, k = Run.now, self._position(index)
        if k is None:
            return Number(0.0, frozenset([OUTSIDE]))
        number = self.cells[k]
        if run.read_by_call is not None:
            run.read_by_call.add(self)
        if run.overwritten is not None:
            return number if (self, k) in run.overwritten else Number(value_of(number), frozenset([(self, k)]))
        if self in run.stopped:
            return hold(number)
        return Number(value_of(number), marks_of(number) | {ACTIVE} if self._flows() else marks_of(number))

    def __setitem__(self, index: Any, number: Any) -> None:
        run, k = Run.now, self._position(index)
        if k is None:
            raise Fault
        use(number)
        hand_over(number)
        if (run.overwritten is not None or run.read_by_call is not None) and self in run.read_by_earlier_calls:
            run.allowed.add("state of a partner lost")
        if run.overwritten is not None:
            run.overwritten.setdefault((self, k), self.cells[k])
        elif not run.has_launched and run.program.mode != "differentiable":
            # An input still, so it keeps its step.
            number = self.cells[k] - hold(self.cells[k]) + number
        elif self._flows() is False:
            number = hold(number)
        elif self._flows() is None and ACTIVE in marks_of(number):
            number = Number(number.value, number.marks | {UNMARKED})
        self.cells[k] = number

    def store_all(self, numbers: Any) -> None:
        for k, number in enumerate(numbers.load_all() if isinstance(numbers, Vector) else numbers):
            self[k] = number

    def fill(self, number: Any) -> None:
        self.store_all([number] * len(self.cells))

    def copy_from(self, other: "Field") -> None:
        was_in_kernel, Run.now.in_kernel = Run.now.in_kernel, True
        self.store_all(other)
        Run.now.in_kernel = was_in_kernel

    def from_numpy(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            self.cells = array.ravel().tolist()
        else:
            array.hand_over()
            self.copy_from(array)

    from_torch = from_numpy

    def to_numpy(self) -> NumPyArray:
        return NumPyArray(map(strip, self.load_all()))

    def to_torch(self, device: str = "cpu") -> Tensor:
        return Tensor(self.load_all() if Run.now.program.mode == "differentiable" else self.to_numpy().cells)

    def values(self) -> np.ndarray:
        return np.reshape([value_of(number) for number in self.cells], self.shape)


class IntegerField(Vector):
    def from_numpy(self, array: NumPyArray) -> None:
        self.cells = list(array.cells)


class VectorField:
    def __init__(self, width: int, dtype: str, length: int, needs_grad: bool) -> None:
        self.rows = [Field((width,), needs_grad) for _ in range(length)]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self.rows)))

    def __getitem__(self, k: int) -> Field:
        return self.rows[k]

    def __setitem__(self, k: int, numbers: Any) -> None:
        self.rows[k].store_all(numbers)

    def from_numpy(self, array: np.ndarray) -> None:
        for row, values in zip(self.rows, array, strict=True):
            row.from_numpy(values)

    def values(self) -> np.ndarray:
        return np.array([row.values() for row in self.rows])
