"""Stand-ins for the modules and built-in functions that programs use."""

import builtins
import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from .arrays import Field, IntegerField, NumPyArray, Tensor, Vector, VectorField
from .numbers import (
    Constant,
    Number,
    apply,
    hand_over,
    hold,
    larger,
    marks_of,
    strip,
    value_of,
)
from .run import Run

Function = Callable[..., Any]


def _lifted(function: Function) -> Function:
    def lifted(first: Any, *others: Any) -> Any:
        return first.map(lifted) if isinstance(first, Vector) else apply(function, first, *others)

    return lifted


def _has_race(function: Function, arguments: tuple[Any, ...]) -> bool:
    name, index = function.__name__, function.__globals__["index"].cells
    if name in ("gather", "scatter", "raise_to") and arguments[0] is arguments[1]:
        return index != list(range(len(index)))
    if name in ("scatter", "raise_to"):
        return len(set(index)) < len(index)
    return name in ("scan", "running_sum", "smooth")


def _kernel(function: Function) -> Function:
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    annotations = [function.__annotations__.get(name) for name in parameters]

    @functools.wraps(function)
    def launch(*arguments: Any) -> Any:
        run = Run.now
        if _has_race(function, arguments):
            run.allowed.add("race")
        if function.__name__ in ("damp", "step"):
            run.allowed.add("captured number changed")
            hand_over(function.__globals__["rate"])
        passed = []
        for annotation, argument in zip(annotations, arguments, strict=True):
            if annotation == "f64":
                hand_over(argument)
            elif annotation == "vector":
                argument = Vector(argument.load_all())
                argument.hand_over()
            elif annotation == "detached array":
                run.stopped.append(argument)
            elif annotation == "array" and not isinstance(argument, Field):
                argument.hand_over()
            passed.append(argument)
        run.in_kernel = run.has_launched = True
        result = function(*passed)
        run.in_kernel = False
        run.stopped.clear()
        return result

    return launch


def _grad_replaced(function: Function) -> Function:
    """Every partner is true, so the call means what it would unmarked."""

    def call(*arguments: Any, **keywords: Any) -> None:
        run = Run.now
        if run.read_by_call is not None or run.overwritten is not None:
            function(*arguments, **keywords)
            return
        run.read_by_call = set()
        function(*arguments, **keywords)
        names = inspect.unwrap(function).__globals__
        # No partner reads the loss, and one works out the scratch field again.
        unread = {names["loss"], names["scratch"]} if function.__name__ == "through_scratch" else {names["loss"]}
        run.read_by_earlier_calls |= run.read_by_call - unread
        run.read_by_call = None

    return call


def _no_grad(function: Function) -> Function:
    def call(*arguments: Any) -> Any:
        run = Run.now
        run.overwritten = {}
        result = function(*arguments)
        for (field, k), old in run.overwritten.items():
            new = field.cells[k]
            if (field, k) in marks_of(new):
                field.cells[k] = Number(value_of(old) + run.hold(new.value - value_of(old)), marks_of(old))
            else:
                field.cells[k] = hold(new)
        run.overwritten = None
        return None if result is None else hold(result)

    return call


def _constant(value: Any) -> Any:
    if isinstance(value, Field) and len(value.cells) > 2:
        return NumPyArray(map(hold, value.load_all()))
    return value.map(_constant) if isinstance(value, Vector) else Constant(hold(value).value)


def _field(dtype: str, shape: Any, needs_grad: bool | None = None) -> Vector:
    shape = shape if isinstance(shape, tuple) else (shape,)
    return IntegerField([]) if dtype == "i32" else Field(shape, needs_grad)


def _vector(numbers: list[Any]) -> Vector:
    return Vector(numbers)


_vector.field = VectorField


@contextlib.contextmanager
def _torch_no_grad() -> Iterator[None]:
    Run.now.in_torch_no_grad = True
    yield
    Run.now.in_torch_no_grad = False


_FUNCTIONS = {name: _lifted(getattr(math, name)) for name in ("sin", "cos", "tanh", "exp", "sqrt", "atan2")}

_TAICHI = SimpleNamespace(
    **_FUNCTIONS,
    max=_lifted(larger),
    select=lambda condition, a, b: a if condition else b,
    f64="f64",
    i32="i32",
    template=lambda: "template",
    types=SimpleNamespace(
        ndarray=lambda needs_grad=True: "array" if needs_grad else "detached array", vector=lambda *_: "vector"
    ),
    field=_field,
    ndarray=_field,
    Vector=_vector,
    kernel=_kernel,
    data_oriented=lambda cls: cls,
    stop_grad=lambda field: Run.now.stopped.append(field),
    ad=SimpleNamespace(
        grad_replaced=_grad_replaced, grad_for=lambda _: lambda partner: partner, no_grad=_no_grad, constant=_constant
    ),
)

_MODULES = {
    "pullback.taichi": SimpleNamespace(taichi=_TAICHI),
    "functools": functools,
    "math": SimpleNamespace(sin=lambda number: apply(math.sin, strip(number))),
    "numpy": SimpleNamespace(
        **_FUNCTIONS,
        maximum=_lifted(larger),
        sum=Vector.sum,
        int32="i32",
        array=lambda numbers, dtype: NumPyArray(numbers),
        linspace=lambda *arguments: NumPyArray(np.linspace(*arguments).tolist()),
    ),
    "torch": SimpleNamespace(
        **_FUNCTIONS,
        float64="f64",
        zeros=lambda length, dtype: Tensor([0.0] * length),
        no_grad=_torch_no_grad,
        tensor=lambda array: Tensor(array.cells),
        from_numpy=lambda array: Tensor(array.cells),
    ),
}

BUILTINS = {
    **vars(builtins),
    "__import__": lambda name, *_: _MODULES[name],
    "float": strip,
    "print": lambda *_: None,
}
