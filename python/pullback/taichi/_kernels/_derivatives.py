"""`ti.ad.grad`, `jacobian` and `hessian`. The compiler differentiates scalars, and this gives them their shapes."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiSyntaxError
from pullback.taichi._kernels import _python_calls
from pullback.taichi._kernels._func import Func
from pullback.taichi._values import _dtypes, _matrix, _scalars, _structs
from pullback.taichi._values._annotations import is_value_type
from pullback.taichi._values._conversions import conform
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._references import Inlined, Record, load
from pullback.taichi._values._scalars import Expr, lower
from pullback.taichi._values._shapes import describe_shape, require_small
from pullback.taichi._values._structs import Struct


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the scalars, vectors and matrices in a nest of structs and tuples."""
    if isinstance(value, Struct):
        members = {name: _map_tensors(function, member) for name, member in value._members.items()}
        return Struct._of(members, value._methods)
    if isinstance(value, tuple | list):
        return tuple(_map_tensors(function, member) for member in value)
    return function(value)


def _arrange(entries: Sequence[Expr], result: Any, argument: Any) -> Any:
    """Gives a Jacobian the nesting of `result`, and within that the nesting of `argument`."""
    width = sum(1 for _ in _structs.scalars_in(argument))
    rows = (iter(entries[start : start + width]) for start in range(0, len(entries), width))

    def block(own_rows: list[Iterator[Expr]], of: Any, by: Any) -> Any:
        found = [next(row) for row in own_rows for _ in _structs.scalars_in(by)]
        if isinstance(of, Matrix) and isinstance(by, Matrix):
            return Matrix._of(require_small((len(of._entries), len(by._entries))), found)
        return _structs.shaped_like(of if isinstance(of, Matrix) else by, iter(found))

    def blocks(of: Any) -> Any:
        own_rows = [next(rows) for _ in _structs.scalars_in(of)]
        return _map_tensors(lambda by: block(own_rows, of, by), argument)

    return _map_tensors(blocks, result)


def _read_only(value: Any) -> Any:
    """A func may assign to a struct that is no place, which here would change a copy unseen."""
    if not isinstance(value, Struct):
        return value
    return Record({name: _read_only(member) for name, member in value._members.items()}, value._methods)


def _has_floats(what: str, value: Any) -> bool:
    scalars = list(_structs.scalars_in(value))
    if not all(map(_scalars.is_scalar, scalars)):
        raise TypeError(f"{what} is {_scalars.describe(value)} but must be a scalar, a vector, a matrix or a struct")
    return any(_dtypes.is_float(_scalars.type_of(scalar)) for scalar in scalars)


class Derivative(Inlined):
    """What `grad`, `jacobian` and `hessian` give. Kernels inline it, and it binds as a method, like a `ti.func`."""

    def __init__(self, kind: str, function: Any, argnums: int | Sequence[int]) -> None:
        if not callable(function):
            raise TypeError(f"ti.ad.{kind} takes a ti.func but got {_scalars.describe(function)}")
        if isinstance(type(function).__call__, Inlined):
            function = function.__call__
        is_several = isinstance(argnums, tuple | list)
        try:
            positions = [operator.index(each) for each in (argnums if is_several else [argnums])]  # type: ignore[union-attr, arg-type]
        except TypeError:
            raise TypeError(f"argnums is {argnums!r} but must be a position or a tuple of positions") from None
        if not positions or min(positions) < 0 or len(set(positions)) != len(positions):
            raise ValueError(f"argnums is {argnums!r} but must hold different positions, counted from 0")
        self._kind, self._function, self._positions, self._is_several = kind, function, positions, is_several
        self._name = getattr(function, "__name__", "the function")
        self.__name__ = f"{kind}({self._name})"

    def __repr__(self) -> str:
        return f"ti.ad.{self.__name__}"

    def __get__(self, instance: object, owner: type | None = None) -> Derivative:
        if instance is None or not hasattr(type(self._function), "__get__"):
            return self
        method = object.__new__(Derivative)
        method.__dict__.update(self.__dict__, _function=self._function.__get__(instance, owner))
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is None:
            raise TaichiSyntaxError(f"only a kernel or a ti.func can call {self!r}; in Python, use ti.ad.Tape")
        return self._inline(*args, **kwargs)

    def _takes_reference(self, parameter: int | str) -> bool:
        return isinstance(self._function, Inlined) and self._function._takes_reference(parameter)

    def _parameters(self) -> list[inspect.Parameter]:
        """Those of the `ti.func` underneath, if there is one."""
        return self._function._parameters() if isinstance(self._function, Func | Derivative) else []

    def _find(self, position: int, given: dict[int | str, Any]) -> tuple[int | str, Any]:
        """An argument to differentiate by, and its key in `given`."""
        parameter = next(iter(self._parameters()[position:]), None)
        key = position if position in given or parameter is None else parameter.name
        value = given.get(key, inspect.Parameter.empty if parameter is None else parameter.default)
        if value is inspect.Parameter.empty:
            raise TypeError(f"{self!r} is by argument {position}, counted from 0, which this call does not have")
        _state.build().reads.use(value)
        value = _matrix.as_tensor(value) if hasattr(value, "__array_interface__") else load(value)
        if parameter is not None and is_value_type(parameter.annotation):
            with contextlib.suppress(TypeError, ValueError):  # The call itself reports it.
                value = conform(value, parameter.annotation)
        what = f"argument {position if parameter is None else parameter.name} of {self!r}"
        if not _has_floats(what, value):
            raise TypeError(f"{what} holds no float, so there is no derivative by it; write 2.0 for 2, or use float()")
        return key, value

    def _call(self, given: dict[int | str, Any]) -> Any:
        args = [value for key, value in given.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
        if isinstance(self._function, Inlined):
            result = self._function._inline(*args, **kwargs)
        else:
            result = _python_calls.call(self._name, self._function, args, kwargs)
        what = f"the result of {self._name}"
        if not _has_floats(what, result) and any(isinstance(each, Expr) for each in _structs.scalars_in(result)):
            raise TypeError(f"{what} holds no float, so it has no derivative; start a sum as 0.0 rather than 0")
        if self._kind != "jacobian" and not _scalars.is_scalar(result):
            shape = describe_shape(result._shape) if isinstance(result, Matrix) else "several values"
            raise TypeError(f"{what} is {shape} but ti.ad.{self._kind} needs a scalar; use ti.ad.jacobian")
        return result

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        build = _state.build()
        builder = build.builder
        given: dict[int | str, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        chosen = dict(self._find(position, given) for position in self._positions)
        values = tuple(chosen.values())
        inputs = builder.begin_subroutine([lower(scalar) for scalar in _structs.scalars_in(values)])
        for key, value in zip(chosen, _structs.shaped_like(values, map(Expr, inputs)), strict=True):
            given[key] = _read_only(value) if self._takes_reference(key) else value
        # No value but the result leaves a subroutine, so lists from outside must not grow in it.
        with build.run_time_control():
            result = self._call(given)
        argument = values if self._is_several else values[0]
        if self._kind == "hessian":
            return _arrange(list(map(Expr, builder.end_with_hessian(lower(result)))), argument, argument)
        entries = builder.end_with_jacobian([lower(scalar) for scalar in _structs.scalars_in(result)])
        return _arrange(list(map(Expr, entries)), result, argument)


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Derivative:
    """The gradient of a `ti.func` that returns a scalar, as a function of the same arguments that kernels can call.

    argnums: the position of the argument to differentiate by, not counting `self`. It may be a scalar, a vector, a
        matrix or a struct, and the gradient has its shape. A tuple of positions gives a tuple of gradients.

    Other arguments, and the fields that `f` reads, are held fixed. The result can be differentiated again.
    """
    return Derivative("grad", f, argnums)


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Derivative:
    """As `grad`, for a `ti.func` that returns anything made of floats.

    Of a vector by a vector it is a matrix, with a row for each entry of the result. There a matrix counts as the vector
    of its entries, row after row. Structs and tuples nest, those of the result outermost.
    """
    return Derivative("jacobian", f, argnums)


def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Derivative:
    """The `jacobian` of the `grad` of `f`. It is exactly symmetric."""
    return Derivative("hessian", f, argnums)
