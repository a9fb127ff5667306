"""`ti.kernel`: compiling an instance for the arguments of a call, and launching it."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from pullback import _core
from pullback._warnings import PullbackWarning
from pullback.taichi import _arrays, _matrix, _scalars, _state
from pullback.taichi._annotations import MatrixType, NdarrayType, is_template, is_value_type, split_element_type
from pullback.taichi._errors import TaichiCompilationError, TaichiSyntaxError, TaichiTypeError, unsupported
from pullback.taichi._function import Definition, Function
from pullback.taichi._matrix import Matrix
from pullback.taichi._statements import Body

_Class = TypeVar("_Class", bound=type)


class _ByIdentity:
    """Keeps its object alive, so that the identity is not given to another."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _template_key(label: str, value: Any) -> object:
    if isinstance(value, (*_scalars.NUMBERS, str, range)):
        return type(value), repr(value)
    if isinstance(value, np.ndarray | _arrays.Ndarray):
        raise TypeError(f"{label} is an array, so it must be annotated with ti.types.ndarray(), not ti.template()")
    if isinstance(value, dict):
        return type(value), *(_template_key(label, item) for item in value.items())
    if isinstance(value, tuple | list | Matrix):
        return type(value), *(_template_key(label, member) for member in value)
    return value if isinstance(value, MatrixType) else _ByIdentity(value)


def _scalars_in(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | Matrix):
        for member in value._entries if isinstance(value, Matrix) else value:
            yield from _scalars_in(member)
    else:
        yield value


def _shaped_like(model: Any, numbers: Iterator[Any]) -> Any:
    if isinstance(model, tuple):
        return tuple(_shaped_like(member, numbers) for member in model)
    if isinstance(model, Matrix):
        return Matrix._of(model._shape, [next(numbers) for _ in model._entries])
    return next(numbers)


@dataclasses.dataclass
class Instance:
    program: _core.Program
    # The program's fields. An integer is the position of an array among the array arguments.
    fields: list[_core.Field | int]
    # What the body returned, for its structure.
    result: Any


class _Interface:
    """A kernel's parameters, sorted by how they reach the compiled code."""

    def __init__(self, definition: Definition, bound: bool) -> None:
        self.definition = definition
        parameters = list(definition.signature.parameters.values())
        self.names = [parameter.name for parameter in parameters]
        self.labels = [f"argument {name} of kernel {definition.name}" for name in self.names]
        self.annotations = [parameter.annotation for parameter in parameters]
        self.templates: list[int] = []
        self.arrays: list[int] = []
        self.values: list[int] = []
        for k, parameter in enumerate(parameters):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self._refuse(f"kernel {definition.name} takes a variable number of arguments, which kernels cannot")
            elif is_template(parameter.annotation) or (k == 0 and (bound or parameter.name == "self")):
                self.templates.append(k)
            elif isinstance(parameter.annotation, NdarrayType):
                self.arrays.append(k)
            elif is_value_type(parameter.annotation):
                self.values.append(k)
            else:
                self._refuse(
                    f"{self.labels[k]} must be annotated with a type such as ti.i32 or ti.f32, with ti.template() or "
                    "with ti.types.ndarray()",
                    parameter.name,
                )
        # A call with this many arguments and no keywords needs no binding.
        self.count = -1 if any(p.kind is p.KEYWORD_ONLY for p in parameters) else len(parameters)
        self.only_scalars = len(self.values) == len(parameters) and not any(
            isinstance(annotation, MatrixType) for annotation in self.annotations
        )

    def _refuse(self, reason: str, parameter: str | None = None) -> NoReturn:
        source = self.definition.source
        nodes = [*source.tree.args.posonlyargs, *source.tree.args.args, *source.tree.args.kwonlyargs]
        error = TaichiTypeError(reason)
        error._places.append(source.show(next((node for node in nodes if node.arg == parameter), source.tree)))
        raise error

    def _scalar_arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        scalars: list[Any] = []
        for k in self.values:
            if not isinstance(self.annotations[k], MatrixType):
                scalars.append(args[k])
                continue
            try:
                scalars.extend(_matrix.entries_for(self.annotations[k]._shape, args[k]))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self.labels[k]}: {error}") from None
        return tuple(scalars)

    def specialise(self, args: tuple[Any, ...]) -> tuple[Instance, _core.Program, tuple[Any, ...]]:
        """The instance for a call, its program on the call's arrays, and the scalars to launch that with."""
        scalars = self._scalar_arguments(args)
        arrays = [args[k] for k in self.arrays]
        forms = [_arrays.form_of(self.labels[k], self.annotations[k], args[k]) for k in self.arrays]
        owners = _arrays.alias_pattern([self.labels[k] for k in self.arrays], arrays)
        templates = [_template_key(self.labels[k], args[k]) for k in self.templates]
        key = (self, *templates, *forms, owners) if templates or arrays else self
        instances = _state.context().instances
        if key not in instances:
            try:
                instances[key] = self._compile(args, forms, owners)
            except TaichiCompilationError as error:
                # The translator's own frames would only bury the user's line.
                raise error.with_traceback(None) from None
        instance = instances[key]
        if not arrays:
            return instance, instance.program, scalars
        fields = [
            _arrays.core_field(self.names[self.arrays[field]], arrays[field]) if isinstance(field, int) else field
            for field in instance.fields
        ]
        return instance, instance.program.rebind(fields), scalars

    def _compile(self, args: tuple[Any, ...], forms: list[_arrays.Form], owners: tuple[int, ...]) -> Instance:
        definition = self.definition
        array_names = [self.names[k] for k in self.arrays]
        stand_ins = _arrays.stand_ins(array_names, forms, owners)
        arguments = {self.names[k]: args[k] for k in self.templates} | dict(zip(array_names, stand_ins, strict=True))
        labels: list[str] = []
        with _state.building(definition.name) as build:
            for k in self.values:
                shape, dtype = split_element_type(self.annotations[k])
                entries = [_scalars.Expr(build.builder.add_parameter(dtype._core)) for _ in range(math.prod(shape))]
                arguments[self.names[k]] = Matrix._of(shape, entries) if shape else entries[0]
                labels += [f"an entry of {self.labels[k]}" if shape else self.labels[k]] * len(entries)
            result = Body(definition.source, arguments, definition.result_annotation).translate()
            if (result is None) != (definition.result_annotation is None):
                self._refuse(
                    f"kernel {definition.name} must both return a value and annotate it, as in `-> ti.f32`, or neither"
                )
            if result is not None:
                build.builder.set_results([_scalars.lower(value) for value in _scalars_in(result)])
        for message, file, line in build.warnings:
            warnings.warn_explicit(message, PullbackWarning, file, line)
        program = _state.context().runtime.make_program(build.builder, list(build.buffers), labels)
        positions = {stand_ins[owner]._storage.core: owner for owner in owners}
        return Instance(program, [positions.get(field, field) for field in build.buffers], result)


class Kernel(Function):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # By the number of bound arguments. The kernel's bound copies share it.
        self._interfaces: dict[int, _Interface] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _state.current.build is not None:
            raise TaichiSyntaxError(f"a kernel cannot call the kernel {self._definition.name}; make it a @ti.func")
        context = _state.context()
        context.newly_placed.clear()
        interface = self._interfaces.get(len(self._bound))
        if interface is None:
            interface = self._interfaces[len(self._bound)] = _Interface(self._definition, bool(self._bound))
        args = self._bound + args
        if kwargs or len(args) != interface.count:
            args = tuple(self._definition.bind(args, kwargs).values())
        instance = context.instances.get(interface) if interface.only_scalars else None
        if instance is None:
            instance, program, args = interface.specialise(args)
        else:
            program = instance.program
        numbers = program.launch(args)
        return None if numbers is None else _shaped_like(instance.result, iter(numbers))

    def grad(self, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported("calling kernel.grad() by hand", "run the kernel inside `with ti.ad.Tape(loss)`")


def kernel(fn: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel: it is compiled at its first call, and its outermost `for` loops run in parallel."""
    return Kernel(fn)


def data_oriented(cls: _Class) -> _Class:
    """Marks a class whose methods are kernels. Each object compiles them with its attributes as constants."""
    return cls
