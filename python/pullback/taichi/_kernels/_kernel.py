"""`ti.kernel`: compiling an instance for the arguments of a call, and launching it."""

from __future__ import annotations

import dataclasses
import functools
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from pullback import _core
from pullback._warnings import PullbackWarning
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._base._errors import TaichiCompilationError, TaichiSyntaxError, TaichiTypeError
from pullback.taichi._fields import _ndarray
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels import _array_arguments
from pullback.taichi._kernels._func import Definition
from pullback.taichi._kernels._statements import Body
from pullback.taichi._values import _annotations, _dtypes, _scalars, _structs
from pullback.taichi._values._annotations import MatrixType, NdarrayType, is_template, is_value_type
from pullback.taichi._values._matrix import Matrix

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
    if isinstance(value, np.ndarray | _ndarray.Ndarray) or _external_arrays.is_tensor(value):
        raise TypeError(f"{label} is an array, so it must be annotated with ti.types.ndarray(), not ti.template()")
    if isinstance(value, _structs.Struct):
        return _template_key(label, _structs.Struct.to_dict(value)), *map(_ByIdentity, value._methods.values())
    if isinstance(value, dict):
        return type(value), *(_template_key(label, item) for item in value.items())
    if isinstance(value, tuple | list | Matrix):
        return type(value), *(_template_key(label, member) for member in value)
    return value if isinstance(value, MatrixType) else _ByIdentity(value)


def _numbers_for_tensors(label: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_numbers_for_tensors(label, member) for member in value]
    return _state.context().lender.numbers_of(label, value) if _external_arrays.is_tensor(value) else value


@dataclasses.dataclass
class Instance:
    program: _core.Program
    # The program's fields. An integer is the position of an array among the array arguments.
    fields: list[_core.Field | int]
    # The positions of the arrays that it writes.
    written: frozenset[int]
    # The fields and ndarrays of floats that it writes and that have no gradient.
    lacking_fields: list[Storage]
    lacking_arrays: list[int]
    # What the body returned, for its structure.
    result: Any
    # Its programs on particular ndarrays, by their ids, each for as long as those live.
    bound: dict[tuple[int, ...], object] = dataclasses.field(default_factory=dict)

    def retain(self, program: _core.Program, arrays: list[Any]) -> bool:
        """Keeps `program` while it is the right one for these very arguments, if that can be known."""
        if not all(isinstance(array, _ndarray.Ndarray) for array in arrays):
            return _state.context().lender.retain(program, arrays)
        key = tuple(map(id, arrays))
        self.bound[key] = program, [weakref.ref(array, lambda _: self.bound.pop(key, None)) for array in arrays]
        return True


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
        self.only_scalars = all(_dtypes.is_dtype(self.annotations[k]) for k in self.values)

    def _refuse(self, reason: str, parameter: str | None = None) -> NoReturn:
        source = self.definition.source
        nodes = [*source.tree.args.posonlyargs, *source.tree.args.args, *source.tree.args.kwonlyargs]
        error = TaichiTypeError(reason)
        error._places.append(source.show(next((node for node in nodes if node.arg == parameter), source.tree)))
        raise error

    def _scalar_arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        scalars: list[Any] = []
        for k in self.values:
            value = _numbers_for_tensors(self.labels[k], args[k])
            if _dtypes.is_dtype(self.annotations[k]):
                scalars.append(value)
                continue
            try:
                scalars.extend(_annotations.scalars_of(self.annotations[k], value))
            except (TypeError, ValueError) as error:
                raise type(error)(f"{self.labels[k]}: {error}") from None
        return tuple(scalars)

    def specialise(self, args: tuple[Any, ...]) -> tuple[Instance, _core.Program, tuple[Any, ...]]:
        """The instance for a call, its program on the call's arrays, and the scalars to launch that with."""
        scalars = self._scalar_arguments(args)
        if not self.arrays:
            instance = self._instance(args, [], ())
            return instance, instance.program, scalars
        labels = [self.labels[k] for k in self.arrays]
        arrays = _state.context().lender.admit(labels, [args[k] for k in self.arrays])
        forms = [
            _array_arguments.form_of(self.labels[k], self.annotations[k], array)
            for k, array in zip(self.arrays, arrays, strict=True)
        ]
        owners, overlaps = _array_arguments.alias_pattern(arrays)
        instance = self._instance(args, forms, owners)
        if instance.lacking_arrays and _state.context().runtime.wants_gradients:
            for k in instance.lacking_arrays:
                arrays[k]._storage.add_gradient()
            return self.specialise(args)
        for a, b in overlaps:
            if owners[a] in instance.written or owners[b] in instance.written:
                raise _core.InvalidArgument(
                    f"{labels[a]} and {labels[b]} overlap in memory but are not the same array, and the kernel writes "
                    "one; pass a copy of one, or pass the whole array and offsets into it"
                )
        fields = [
            _array_arguments.core_field(
                self.names[self.arrays[field]], forms[field], arrays[field], field in instance.written
            )
            if isinstance(field, int)
            else field
            for field in instance.fields
        ]
        return instance, instance.program.rebind(fields), scalars

    def _instance(self, args: tuple[Any, ...], forms: list[_array_arguments.Form], owners: tuple[int, ...]) -> Instance:
        context = _state.context()
        key = (self, *[_template_key(self.labels[k], args[k]) for k in self.templates], *forms, owners)
        instance = context.instances.get(key)
        if instance is None:
            start = time.perf_counter()
            try:
                # Another thread may have been quicker, and its instance is the one that calls are routed to.
                instance = context.instances.setdefault(key, self._compile(args, forms, owners))
            except TaichiCompilationError as error:
                # The translator's own frames would only bury the user's line.
                raise error.with_traceback(None) from None
            finally:
                context.compile_seconds += time.perf_counter() - start
        if not (instance.lacking_fields and context.runtime.wants_gradients):
            return instance
        for storage in instance.lacking_fields:
            storage.add_gradient()
        return self._instance(args, forms, owners)

    def _translate(self, arguments: dict[str, Any], labels: list[str]) -> Any:
        definition, builder = self.definition, _state.builder()
        for k in self.values:
            dtypes = _annotations.scalar_types(self.annotations[k])
            entries = [_scalars.Expr(builder.add_parameter(dtype._core)) for dtype in dtypes]
            arguments[self.names[k]] = _annotations.assemble(self.annotations[k], iter(entries))
            is_scalar = _dtypes.is_dtype(self.annotations[k])
            labels += [self.labels[k] if is_scalar else f"an entry of {self.labels[k]}"] * len(entries)
        result = Body(definition.source, arguments, definition.result_annotation).translate()
        if (result is None) != (definition.result_annotation is None):
            self._refuse(
                f"kernel {definition.name} must both return a value and annotate it, as in `-> ti.f32`, or neither"
            )
        if result is not None:
            builder.set_results([_scalars.lower(value) for value in _structs.scalars_in(result)])
        return result

    def _compile(self, args: tuple[Any, ...], forms: list[_array_arguments.Form], owners: tuple[int, ...]) -> Instance:
        array_names = [self.names[k] for k in self.arrays]
        stand_ins = _array_arguments.stand_ins(array_names, forms, owners)
        arguments = {self.names[k]: args[k] for k in self.templates} | dict(zip(array_names, stand_ins, strict=True))
        stopped: dict[int, set[_core.Field]] = {}
        # `stop_grad` holds for all of its block, so one that comes after a read takes a second pass.
        for _ in range(2):
            labels: list[str] = []
            with _state.building(self.definition.name) as build:
                build.stopped = stopped
                result = self._translate(dict(arguments), labels)
            if not build.stopped_late:
                break
        for message, file, line in build.warnings:
            warnings.warn_explicit(message, PullbackWarning, file, line)
        context = _state.context()
        program = context.runtime.make_program(build.builder, list(build.buffers), labels)
        positions = {stand_ins[owner]._storage.core: owner for owner in owners}
        written = {field for field, writes in zip(build.buffers, program.writes, strict=True) if writes}
        lacking = {
            core: storage
            for core, storage in build.storages.items()
            if core in written and not core.has_gradient and _dtypes.is_float(storage.dtype._core)
        }
        return Instance(
            program,
            [positions.get(field, field) for field in build.buffers],
            frozenset(position for core, position in positions.items() if core in written),
            [storage for core, storage in lacking.items() if core not in positions],
            [position for core, position in positions.items() if core in lacking and not forms[position].owner],
            result,
        )


class Kernel(_core.Dispatcher):
    """A compiled function. `kernel.grad(...)` runs its reverse by hand, on the fields as they are."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._definition = Definition(function)
        # As a function and as a method.
        self._interfaces: dict[bool, _Interface] = {}
        functools.update_wrapper(self, function)

    def _call(self, owner: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any], reverse: bool) -> Any:
        """A call that the base class has no program for."""
        name, is_method = self._definition.name, bool(owner)
        if _state.current.build is not None:
            raise TaichiSyntaxError(f"a kernel cannot call the kernel {name}; make it a @ti.func")
        context = _state.context()
        if is_method not in self._interfaces:
            self._interfaces[is_method] = _Interface(self._definition, is_method)
        interface = self._interfaces[is_method]
        args = owner + args
        if kwargs or len(args) != interface.count:
            args = tuple(self._definition.bind(args, kwargs).values())
        # The turn keeps other threads from the arrays' fields, and from a lender that is not theirs.
        with context.runtime:
            instance, program, scalars = interface.specialise(args)
            if context.timings is None:
                self._offer(interface, instance, program, is_method, args)
            start = time.perf_counter()
            numbers = program.launch(scalars, reverse)
        if context.timings is not None:
            context.timings.setdefault(f"{name}.grad" if reverse else name, []).append(time.perf_counter() - start)
        return None if numbers is None else _structs.shaped_like(instance.result, iter(numbers))

    def _offer(
        self, interface: _Interface, instance: Instance, program: _core.Program, is_method: bool, args: tuple[Any, ...]
    ) -> None:
        """Lets later calls like this one run no Python code, if they are simple enough."""
        arrays = [args[k] for k in interface.arrays]
        if not interface.only_scalars or interface.count < 0 or (arrays and not instance.retain(program, arrays)):
            return
        if instance.result is not None and not _scalars.is_scalar(instance.result):
            return
        for k in interface.templates:
            if type(args[k]) not in (int, float, bool) and not isinstance(_template_key("", args[k]), _ByIdentity):
                return
        in_key = [k not in interface.values for k in range(len(args))]
        self._remember(program, is_method, args, in_key, bool(instance.lacking_fields or instance.lacking_arrays))

    def __reduce__(self) -> str:
        """Copied and pickled by name, as a function is."""
        return self._definition.source.function.__qualname__


def kernel(fn: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel: it is compiled at its first call, and its outermost `for` loops run in parallel."""
    return Kernel(fn)


def data_oriented(cls: _Class) -> _Class:
    """Marks a class whose methods are kernels. Each object compiles them with its attributes as constants."""
    return cls
