"""`ti.kernel` and `ti.func`."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import numpy as np

from pullback import _core
from pullback.taichi import _dtypes, _references, _scalars, _state
from pullback.taichi._errors import TaichiCompilationError, TaichiSyntaxError, TaichiTypeError, unsupported
from pullback.taichi._expressions import Inlined
from pullback.taichi._matrix import Matrix
from pullback.taichi._source import Source
from pullback.taichi._statements import Body, conform

MAX_INLINING_DEPTH = 32

_Self = TypeVar("_Self", bound="_Function")
_Class = TypeVar("_Class", bound=type)


def _is_template(annotation: object) -> bool:
    return annotation is _dtypes.Template or isinstance(annotation, _dtypes.Template)


class _Function:
    """What kernels and funcs share. Nothing is translated before the first call, so dead code need not be valid."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"expected a function defined with `def` but got {function!r}")
        self._source = Source(function)
        self._bound: tuple[Any, ...] = ()
        functools.update_wrapper(self, function)

    def __get__(self: _Self, instance: object, owner: type | None = None) -> _Self:
        if instance is None:
            return self
        method = copy.copy(self)
        method._bound = (instance,)
        return method

    @property
    def _name(self) -> str:
        return self._source.function.__name__

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._source.function, eval_str=True)

    def _result_annotation(self) -> Any:
        annotation = self._signature.return_annotation
        return None if annotation is inspect.Signature.empty else annotation

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*self._bound, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)


class Func(_Function, Inlined):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is None:
            raise TaichiSyntaxError(f"{self._name} is a ti.func, which only a kernel or another ti.func can call")
        return self._inline(*args, **kwargs)

    def _takes_reference(self, parameter: int | str) -> bool:
        parameters = self._signature.parameters
        if isinstance(parameter, int):
            parameter = "".join(list(parameters)[len(self._bound) + parameter :][:1])
        return parameter in parameters and _is_template(parameters[parameter].annotation)

    def _inline(self, *args: Any, **kwargs: Any) -> Any:
        build = _state.build()
        if build.inlining_depth == MAX_INLINING_DEPTH:
            raise TaichiSyntaxError(
                f"calls of ti.func nest more than {MAX_INLINING_DEPTH} deep; they are inlined, so recursion must end "
                "by a ti.static condition"
            )
        arguments = self._bind(args, kwargs)
        for name, parameter in self._signature.parameters.items():
            if parameter.annotation is inspect.Parameter.empty:
                arguments[name] = _references.declare(arguments[name])
            elif not _is_template(parameter.annotation):
                arguments[name] = _references.declare(conform(arguments[name], parameter.annotation))
        build.inlining_depth += 1
        result = Body(self._source, arguments, self._result_annotation()).translate()
        build.inlining_depth -= 1
        return result


class _ByIdentity:
    """Keeps its object alive, so that the identity is not given to another."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _template_key(value: Any) -> Hashable:
    if isinstance(value, (*_scalars.NUMBERS, str)):
        return type(value), repr(value)
    if isinstance(value, np.ndarray):
        unsupported("a NumPy array as a kernel's argument", "copy it into a field with from_numpy")
    if isinstance(value, tuple | list | Matrix):
        return type(value), *map(_template_key, value)
    return _ByIdentity(value)


class Kernel(_Function):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # How many arguments a call can pass straight on. Known after the first call, and none if it has templates.
        self._plain_count = -1

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is not None:
            raise TaichiSyntaxError(f"a kernel cannot call the kernel {self._name}; make it a @ti.func")
        session = _state.session()
        session.newly_placed.clear()
        program = session.instances.get(self._source) if len(args) == self._plain_count and not kwargs else None
        if program is None:
            program, args = self._specialise(session, self._bind(args, kwargs))
        results = program.launch(args)
        if results is None:
            return None
        return results[0] if _dtypes.is_dtype(self._result_annotation()) else tuple(results)

    def grad(self, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported("calling kernel.grad() by hand", "run the kernel inside `with ti.ad.Tape(loss)`")

    def _specialise(self, session: _state.Session, arguments: dict[str, Any]) -> tuple[_core.Program, tuple[Any, ...]]:
        """The instance for these template arguments, and the arguments that remain."""
        templates = {
            name: arguments.pop(name)
            for position, (name, parameter) in enumerate(self._signature.parameters.items())
            if position < len(self._bound) or _is_template(parameter.annotation)
        }
        key = (self._source, *map(_template_key, templates.values())) if templates else self._source
        if key not in session.instances:
            try:
                session.instances[key] = self._compile(session, templates, list(arguments))
            except TaichiCompilationError as error:
                # The translator's own frames would only bury the user's line.
                raise error.with_traceback(None) from None
        if not templates:
            self._plain_count = len(arguments)
        return session.instances[key], tuple(arguments.values())

    def _refuse(self, reason: str, parameter: str | None = None) -> NoReturn:
        tree = self._source.tree
        nodes = [*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs]
        error = TaichiTypeError(reason)
        error._places.append(self._source.show(next((node for node in nodes if node.arg == parameter), tree)))
        raise error

    def _compile(self, session: _state.Session, templates: dict[str, Any], names: list[str]) -> _core.Program:
        with _state.building(self._name) as build:
            arguments = dict(templates)
            for name in names:
                parameter = self._signature.parameters[name]
                if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                    self._refuse(f"kernel {self._name} takes a variable number of arguments, which kernels cannot")
                if not _dtypes.is_dtype(parameter.annotation):
                    self._refuse(
                        f"argument {name} of kernel {self._name} must be annotated with a scalar type such as ti.i32 "
                        "or ti.f32, or with ti.template()",
                        name,
                    )
                arguments[name] = _scalars.Expr(
                    build.builder.add_parameter(_dtypes.resolve(parameter.annotation)._core)
                )
            annotation = self._result_annotation()
            result = Body(self._source, arguments, annotation).translate()
            if (result is None) != (annotation is None):
                self._refuse(
                    f"kernel {self._name} must both return a value and annotate it, as in `-> ti.f32`, or neither"
                )
            if result is not None:
                results = result if isinstance(result, tuple) else [result]
                if not all(map(_scalars.is_scalar, results)):
                    self._refuse(f"kernel {self._name} must return scalars; store a vector in a field instead")
                build.builder.set_results([_scalars.lower(value) for value in results])
        labels = [f"argument {name} of kernel {self._name}" for name in names]
        return session.runtime.make_program(build.builder, list(build.buffers), labels)


def kernel(fn: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel: it is compiled at its first call, and its outermost `for` loops run in parallel."""
    return Kernel(fn)


def func(fn: Callable[..., Any]) -> Func:
    """Makes a function callable from kernels, where it is inlined."""
    return Func(fn)


def data_oriented(cls: _Class) -> _Class:
    """Marks a class whose methods are kernels. Each object compiles them with its attributes as constants."""
    return cls
