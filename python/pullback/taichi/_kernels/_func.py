"""What kernels and funcs share, and `ti.func`."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from pullback.taichi._base import _state
from pullback.taichi._base._errors import TaichiNameError, TaichiSyntaxError, TaichiTypeError
from pullback.taichi._base._limits import MAX_INLINING_DEPTH
from pullback.taichi._kernels import _array_arguments
from pullback.taichi._kernels._source import Source
from pullback.taichi._kernels._statements import Body
from pullback.taichi._values import _references
from pullback.taichi._values._annotations import NdarrayType, is_template
from pullback.taichi._values._conversions import conform, conform_loosely
from pullback.taichi._values._references import Inlined


class Definition:
    """A function as it was written. Nothing is evaluated before the first call, so dead code need not be valid."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a function defined with `def` but got {function!r}")
        self.source = Source(function)
        self.name = function.__name__

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        source = self.source
        try:
            return inspect.signature(source.function, locals=source.closure(), eval_str=True, follow_wrapped=False)
        except NameError as cause:
            error = TaichiNameError(f"in an annotation, {cause}; one that is a string can use only global names")
            error._places.append(source.show(source.tree))
            raise error from None

    @functools.cached_property
    def names(self) -> list[str]:
        return list(self.signature.parameters)

    @functools.cached_property
    def references(self) -> frozenset[str]:
        """The parameters that are not copied."""
        return frozenset(
            name
            for name, parameter in self.signature.parameters.items()
            if is_template(parameter.annotation) or isinstance(parameter.annotation, NdarrayType) or name == "self"
        )

    @property
    def result_annotation(self) -> Any:
        annotation = self.signature.return_annotation
        return None if annotation is inspect.Signature.empty else annotation

    def translate(self, arguments: dict[str, Any], convert: Callable[[Any, Any], Any]) -> Any:
        """Gives the result, after `convert` has applied its annotation."""
        annotation = self.result_annotation
        body = Body(self.source, arguments, lambda value: value if annotation is None else convert(value, annotation))
        return body.translate()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)


class Func(Inlined):
    """A function that kernels inline. It binds as a method, like a plain one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._definition = Definition(function)
        self._bound: tuple[Any, ...] = ()
        self._unbound: Func | None = None
        functools.update_wrapper(self, function)

    def __get__(self, instance: object, owner: type | None = None) -> Func:
        if instance is None:
            return self
        method = object.__new__(type(self))
        method.__dict__.update(self.__dict__, _bound=(instance,), _unbound=self)
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is None:
            raise TaichiSyntaxError(
                f"{self._definition.name} is a ti.func, which only a kernel or another ti.func can call; "
                "a ti.pyfunc can be called from Python too"
            )
        return self._inline(*args, **kwargs)

    def _takes_reference(self, parameter: int | str) -> bool:
        if isinstance(parameter, int):
            parameter = "".join(self._definition.names[len(self._bound) + parameter :][:1])
        return parameter in self._definition.references

    def _parameters(self) -> list[inspect.Parameter]:
        """Without a bound `self`."""
        return list(self._definition.signature.parameters.values())[len(self._bound) :]

    def _convert(self, value: Any, annotation: Any, is_result: bool = False) -> Any:
        return conform_loosely(value, annotation, is_result)

    def _too_deep(self) -> str:
        return (
            f"calls of ti.func nest more than {MAX_INLINING_DEPTH} deep; they are inlined, so recursion must end by a "
            "ti.static condition"
        )

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        build, definition = _state.build(), self._definition
        if build.inlining_depth == MAX_INLINING_DEPTH:
            raise TaichiSyntaxError(self._too_deep())
        build.count_unrolled()
        arguments = definition.bind(self._bound + args, kwargs)
        build.reads.defaults(definition.source.function)
        for name, parameter in definition.signature.parameters.items():
            annotation = parameter.annotation
            if arguments[name] is parameter.default and name not in definition.references:
                build.reads.use(parameter.default)
            if isinstance(annotation, NdarrayType):
                _array_arguments.check_func_argument(
                    f"argument {name} of {definition.name}", annotation, arguments[name]
                )
            elif name in definition.references or (self._bound and name == definition.names[0]):
                pass
            elif annotation is inspect.Parameter.empty:
                arguments[name] = _references.declare(arguments[name])
            else:
                try:
                    arguments[name] = _references.declare(self._convert(arguments[name], annotation))
                except (TypeError, ValueError) as error:
                    raise TaichiTypeError(f"argument {name} of {definition.name}: {error}") from None
        build.inlining_depth += 1
        result = definition.translate(arguments, functools.partial(self._convert, is_result=True))
        build.inlining_depth -= 1
        return result


class _PyFunc(Func):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is None:
            return self._definition.source.function(*self._bound, *args, **kwargs)
        return self._inline(*args, **kwargs)


class _RealFunc(Func):
    def _convert(self, value: Any, annotation: Any, is_result: bool = False) -> Any:
        return conform(value, annotation)

    def _too_deep(self) -> str:
        return "Pullback does not support run-time recursion in a ti.real_func; write it as a loop"

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        build = _state.build()
        build.real_func_depth += 1
        result = super()._inline(*args, **kwargs)
        build.real_func_depth -= 1
        return result


def func(fn: Callable[..., Any], is_real_function: bool = False) -> Func:
    """Makes a function callable from kernels, where it is inlined."""
    return real_func(fn) if is_real_function else Func(fn)


def pyfunc(fn: Callable[..., Any]) -> Func:
    """Like `func`, but Python can call it too."""
    return _PyFunc(fn)


def real_func(fn: Callable[..., Any]) -> Func:
    """Like `func`, but its loops are always serial."""
    return _RealFunc(fn)
