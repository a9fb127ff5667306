"""NumPy's ufuncs on tracked numbers, and the small arrays of them that result."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from pullback.taichi._tracking import _escapes, _functions
from pullback.taichi._tracking._tracked import Tracked, as_objects, derive, value_of

# Each entry is an object, so a larger result, which is likely a picture, is stripped instead.
_MAX_ENTRIES = 4096
_HAVE_OWN_RULES = ("pullback.taichi._values", "pullback.taichi.linalg")

_OPS = """
    add:add subtract:sub multiply:mul divide:div power:pow float_power:pow negative:neg absolute:abs fabs:abs sqrt:sqrt
    exp:exp log:log sin:sin cos:cos tan:tan tanh:tanh arcsin:asin arccos:acos arctan2:atan2 minimum:min maximum:max
    remainder:mod fmin:min fmax:max
""".split()
_STEPS = "floor ceil rint trunc sign floor_divide heaviside".split()


def _like(ufunc: np.ufunc, formula: Any) -> Callable[..., Any]:
    """NumPy's value, with the derivative of `formula`."""
    return lambda *numbers: derive("cast", lambda _: ufunc(*map(value_of, numbers)), formula(*numbers))


_FUNCTIONS: dict[np.ufunc, Callable[..., Any]] = {
    ufunc: functools.partial(derive, op, ufunc)
    for ufunc, op in ((getattr(np, a), b) for a, b in (each.split(":") for each in _OPS))
}
_FUNCTIONS |= {
    ufunc: _like(ufunc, formula)
    for ufunc, formula in {
        np.positive: operator.pos,
        np.conjugate: operator.pos,
        np.square: lambda x: x * x,
        np.reciprocal: lambda x: np.divide(1, x),
        np.cbrt: lambda x: np.power(abs(x), 1 / 3) * (1 if x > 0 else -1),
        np.hypot: lambda x, y: derive("norm_root", np.sqrt, x * x + y * y),
        np.arctan: lambda x: np.arctan2(x, 1),
        np.sinh: lambda x: (np.exp(x) - np.exp(-x)) / 2,
        np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
        np.exp2: lambda x: np.power(2, x),
        np.expm1: np.exp,
        np.log1p: lambda x: np.log(1 + x),
        np.log2: lambda x: np.log(x) / math.log(2),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.radians: lambda x: x * math.pi / 180,
        np.deg2rad: lambda x: x * math.pi / 180,
        np.degrees: lambda x: x * 180 / math.pi,
        np.rad2deg: lambda x: x * 180 / math.pi,
    }.items()
}


class TrackedArray(np.ndarray[Any, Any]):
    """An array of objects, some of them tracked numbers."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _functions.USING_FILES:
            return _call_stripped(function, args, kwargs)
        try:
            return super().__array_function__(function, types, args, kwargs)
        except (TypeError, AttributeError):
            # NumPy has no way to do this with objects.
            return _call_stripped(function, args, kwargs)

    def __repr__(self) -> str:
        return repr(values_of(self))

    def __str__(self) -> str:
        return str(values_of(self))


def array_of(entries: Iterable[Any], shape: tuple[int, ...]) -> TrackedArray:
    return np.fromiter(entries, object).reshape(shape).view(TrackedArray)


def _map(function: Callable[[Any], Any], operand: Any) -> Any:
    if isinstance(operand, TrackedArray):
        return np.array(list(map(function, operand.flat)), np.float64).reshape(operand.shape)
    return function(operand) if type(operand) is Tracked else operand


def values_of(array: TrackedArray) -> Any:
    return _map(value_of, array)


def stripped(operand: Any) -> Any:
    return _map(float, operand)


def _call_stripped(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*map(stripped, args), **{name: stripped(value) for name, value in kwargs.items()})


def _objects(operand: Any) -> npt.NDArray[Any]:
    if isinstance(operand, list | tuple):
        return np.stack([_objects(each) for each in operand])
    return as_objects(operand) if np.isscalar(operand) else np.asarray(operand).astype(object)


def apply_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if any(type(each).__module__.startswith(_HAVE_OWN_RULES) for each in inputs):
        return NotImplemented
    if ufunc.__name__ in _STEPS or all(signature[-1] == "?" for signature in ufunc.types if "d" in signature[0]):
        return getattr(ufunc, method)(*(_map(value_of, each) for each in inputs), **options)
    targets = options.pop("out", ())
    # A picture is better off as floats.
    if not targets and any(type(each) is np.ndarray for each in inputs) and _escapes.is_only_shown():
        return getattr(ufunc, method)(*(_map(value_of, each) for each in inputs), **options)
    function = ufunc if ufunc is np.matmul else _FUNCTIONS.get(ufunc)
    is_small = all(np.size(value_of(each)) <= _MAX_ENTRIES for each in inputs if not isinstance(each, list | tuple))
    has_room = all(isinstance(target, TrackedArray) for target in targets)
    if function is None or not is_small or not has_room or options.get("dtype") is not None:
        result = getattr(ufunc, method)(*map(stripped, inputs), **options)
    else:
        if method == "reduce" and options.get("axis", 0) is None and not options.get("keepdims"):
            inputs, options["axis"] = [inputs[0].ravel()], 0
        objects = ufunc if ufunc is np.matmul else np.frompyfunc(function, ufunc.nin, 1)
        result = getattr(objects, method)(*map(_objects, inputs), **options)
        result = result.view(TrackedArray) if isinstance(result, np.ndarray) else result
    for target in targets:
        target[...] = result
    return targets[0] if targets else result
