"""`ti.kernel`: compiling an instance for the arguments of a call, and launching it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from pullback import _core
from pullback._warnings import PullbackWarning
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._base._errors import TaichiCompilationError, TaichiSyntaxError, TaichiTypeError
from pullback.taichi._base._lengths import Formulas
from pullback.taichi._base._out_of_scope import Refused
from pullback.taichi._fields._storage import Storage
from pullback.taichi._kernels import _array_arguments, _boundary
from pullback.taichi._kernels._array_arguments import Form
from pullback.taichi._kernels._func import Definition
from pullback.taichi._kernels._indirect_reads import Reads
from pullback.taichi._kernels._instances import Instance, Instances, template_key
from pullback.taichi._kernels._stand_ins import StandIns, short_inner_axes
from pullback.taichi._values import _annotations, _argument_packs, _dtypes, _scalars, _structs
from pullback.taichi._values._annotations import NdarrayType, is_template, is_value_type
from pullback.taichi._values._conversions import conform_exactly

_Class = TypeVar("_Class", bound=type)


def _numbers_for_tensors(label: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return [_numbers_for_tensors(label, member) for member in value]
    return _state.context().lender.numbers_of(label, value) if _external_arrays.is_tensor(value) else value


class _Interface:
    """A kernel's parameters, sorted by how they reach the compiled code."""

    def __init__(self, definition: Definition, bound: bool) -> None:
        self.definition = definition
        parameters = list(definition.signature.parameters.values())
        if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
            self._refuse(f"kernel {definition.name} takes a variable number of arguments, which kernels cannot")
        self._declared = {parameter.name: parameter.annotation for parameter in parameters}
        plain = dict(each for pair in self._declared.items() for each in _argument_packs.spread_annotation(*pair))
        self.names = list(plain)
        self.labels = [f"argument {name} of kernel {definition.name}" for name in self.names]
        self.annotations = list(plain.values())
        self.templates: list[int] = []
        self.arrays: list[int] = []
        self.values: list[int] = []
        for k, (name, annotation) in enumerate(plain.items()):
            if is_template(annotation) or (k == 0 and (bound or name == "self")):
                self.templates.append(k)
            elif isinstance(annotation, NdarrayType):
                self.arrays.append(k)
            elif is_value_type(annotation):
                self.values.append(k)
            elif isinstance(annotation, Refused):
                annotation.refuse()
            else:
                self._refuse(
                    f"{self.labels[k]} must be annotated with a type such as ti.i32 or ti.f32, with ti.template() or "
                    "with ti.types.ndarray()",
                    name,
                )
        # A call with this many arguments and no keywords needs no binding.
        is_simple = plain.keys() == self._declared.keys() and all(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self.count = len(parameters) if is_simple else -1
        self.only_scalars = all(_dtypes.is_dtype(self.annotations[k]) for k in self.values)
        self._array_labels = [self.labels[k] for k in self.arrays]
        self._array_parameters = [_array_arguments.Parameter(self.labels[k], self.annotations[k]) for k in self.arrays]
        self._instances: Instances | None = None

    def _refuse(self, reason: str, parameter: str | None = None) -> NoReturn:
        source = self.definition.source
        nodes = [*source.tree.args.posonlyargs, *source.tree.args.args, *source.tree.args.kwonlyargs]
        error = TaichiTypeError(reason)
        error._places.append(source.show(next((node for node in nodes if node.arg == parameter), source.tree)))
        raise error

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One for each of `names`."""
        found: list[Any] = []
        for name, value in self.definition.bind(args, kwargs).items():
            try:
                found += _argument_packs.spread_value(self._declared[name], value)
            except TypeError as error:
                raise TypeError(f"argument {name} of kernel {self.definition.name}: {error}") from None
        return tuple(found)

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
            instance, _ = self._instance(args, [], (), ())
            assert instance.program is not None
            return instance, instance.program, scalars
        labels = self._array_labels
        context = _state.context()
        given = [args[k] for k in self.arrays]
        arrays = context.lender.admit(labels, given)
        forms: list[Form] = []
        lengths: tuple[int, ...] = ()
        for parameter, array in zip(self._array_parameters, arrays, strict=True):
            form, shape = parameter.accept(array)
            forms.append(form)
            lengths += shape
        owners, overlaps = _array_arguments.alias_pattern(arrays)
        instance, settings = self._instance(args, forms, owners, lengths)
        lacking = [arrays[k]._storage for k in instance.lacking_arrays if context.runtime.wants_gradients]
        if lacking := [storage for storage in lacking if storage.lacks_gradient]:
            for storage in lacking:
                storage.add_gradient()
            return self.specialise(args)
        for a, b in overlaps:
            if owners[a] in instance.written or owners[b] in instance.written:
                raise _core.InvalidArgument(
                    f"{labels[a]} and {labels[b]} overlap in memory but are not the same array, and the kernel writes "
                    "one; pass a copy of one, or pass the whole array and offsets into it"
                )
        context.lender.writes_gradients = instance.code.writes_gradients
        fields = [
            _array_arguments.core_field(
                self.names[self.arrays[field]], forms[field], arrays[field], field in instance.written
            )
            if isinstance(field, int)
            else field
            for field in instance.fields
        ]
        if context.runtime.tracks:
            _boundary.watch_loans(context.runtime, instance, given, arrays, fields)
        for place in instance.duals:
            fields[place].require_plane(_core.Plane.dual)
        program = instance.code.bind(fields, settings)
        if context.runtime.uses_cuda:
            context.lender.order(program, arrays)
        return instance, program, scalars

    def _instance(
        self, args: tuple[Any, ...], forms: list[Form], owners: tuple[int, ...], lengths: tuple[int, ...]
    ) -> tuple[Instance, list[Any]]:
        """The instance for a call, and its settings for these lengths."""
        context = _state.context()
        if self._instances is None or self._instances.registry is not context.instances:
            self._instances = Instances(context)
        objects: list[object] = []
        key = (*[template_key(self.labels[k], args[k], objects) for k in self.templates], *forms, owners)
        family, current = self._instances.family(key), []
        for instance in family:
            if instance.captured.hold():
                current.append(instance)
                if (settings := instance.settings_for(lengths)) is not None:
                    break
        else:
            start = time.perf_counter()
            try:
                instance, storages = self._extend(current, args, forms, owners, lengths)
            except TaichiCompilationError as error:
                # The translator's own frames would only bury the user's line.
                raise error.with_traceback(None) from None
            finally:
                context.compile_seconds += time.perf_counter() - start
            self._instances.add(key, instance, [*objects, *storages])
            if family and not current:
                self._instances.warn_of_change(family[-1].captured)
            settings = instance.settings_for(lengths)
            assert settings is not None
        if not (instance.lacking_fields and context.runtime.wants_gradients):
            return instance, settings
        for storage in [reference() for reference in instance.lacking_fields]:
            if storage is not None:
                storage.add_gradient()
        return self._instance(args, forms, owners, lengths)

    def _extend(
        self,
        family: Sequence[Instance],
        args: tuple[Any, ...],
        forms: list[Form],
        owners: tuple[int, ...],
        lengths: tuple[int, ...],
    ) -> tuple[Instance, list[Storage]]:
        """The first of a family is for one shape, and the second for all."""
        if family:
            fixed = [
                slot
                for slot in short_inner_axes(forms, lengths)
                if all(slot in old.formulas.fixed and old.formulas.lengths[slot] == lengths[slot] for old in family)
            ]
            # A mistake is reported from the translation with plain numbers.
            with contextlib.suppress(TaichiCompilationError):
                return self._compile(args, forms, owners, Formulas(lengths, fixed))
        return self._compile(args, forms, owners, Formulas(lengths, range(len(lengths))))

    def _translate(self, arguments: dict[str, Any], labels: list[str]) -> Any:
        definition, builder = self.definition, _state.builder()
        for k in self.values:
            dtypes = _annotations.scalar_types(self.annotations[k])
            entries = [_scalars.Expr(builder.add_parameter(dtype._core)) for dtype in dtypes]
            arguments[self.names[k]] = _annotations.assemble(self.annotations[k], iter(entries))
            is_scalar = _dtypes.is_dtype(self.annotations[k])
            labels += [self.labels[k] if is_scalar else f"an entry of {self.labels[k]}"] * len(entries)
        arguments = {name: _argument_packs.gather(name, kind, arguments) for name, kind in self._declared.items()}
        result = definition.translate(arguments, conform_exactly)
        if (result is None) != (definition.result_annotation is None):
            self._refuse(
                f"kernel {definition.name} must both return a value and annotate it, as in `-> ti.f32`, or neither"
            )
        if result is not None:
            builder.set_results([_scalars.lower(value) for value in _structs.scalars_in(result)])
        return result

    def _template_objects(self, args: tuple[Any, ...]) -> list[tuple[str, object]]:
        """The objects in the template arguments, each with its argument's name."""
        found: list[tuple[str, object]] = []
        for k in self.templates:
            objects: list[object] = []
            template_key(self.labels[k], args[k], objects)
            found += [(self.names[k], value) for value in objects]
        return found

    def _compile(
        self, args: tuple[Any, ...], forms: list[Form], owners: tuple[int, ...], formulas: Formulas
    ) -> tuple[Instance, list[Storage]]:
        """Also gives the storages of the fields that the code uses."""
        names = [self.names[k] for k in self.arrays]
        stand_ins = StandIns(names, forms, owners, formulas)
        arguments = {self.names[k]: args[k] for k in self.templates} | dict(zip(names, stand_ins.fields, strict=True))
        reads = Reads(self.definition.source.function, self._template_objects(args))
        stopped: dict[int, set[_core.Field]] = {}
        with formulas:
            # `stop_grad` holds for all of its block, so one that comes after a read takes a second pass.
            for _ in range(2):
                labels: list[str] = []
                with _state.building(self.definition.name, reads) as build:
                    build.stopped, build.has_symbols = stopped, len(formulas.fixed) < len(formulas.lengths)
                    result = self._translate(dict(arguments), labels)
                if not build.stopped_late:
                    break
        stand_ins.open_axes(build)
        for message, file, line in build.warnings:
            warnings.warn_explicit(message, PullbackWarning, file, line)
        code = _state.context().runtime.compile(build.builder, labels, build.sparse_if_any)
        positions = stand_ins.positions
        written = {field for field, writes in zip(build.buffers, code.writes, strict=True) if writes}
        lacking = {
            core: storage for core, storage in build.storages.items() if core in written and storage.lacks_gradient
        }
        instance = Instance(
            code,
            [positions.get(field, field) for field in build.buffers],
            formulas,
            [slot for slot, _ in build.settings],
            frozenset(position for core, position in positions.items() if core in written),
            [place for place, core in enumerate(build.buffers) if stand_ins.needs_dual(core)],
            [weakref.ref(storage) for core, storage in lacking.items() if core not in positions],
            [position for core, position in positions.items() if core in lacking and not forms[position].owner],
            None if result is None else _structs.shaped_like(result, itertools.repeat(0)),
            reads.finish(),
            None if forms else code.bind(list(build.buffers), []),
        )
        return instance, [storage for core, storage in build.storages.items() if core not in positions]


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
            args = interface.bind(args, kwargs)
        # The turn keeps other threads from the arrays' fields, and from a lender that is not theirs.
        with context.runtime, context.lender.launching(args, reverse):
            instance, program, scalars = interface.specialise(args)
            runtime = context.runtime
            lost = None
            if runtime.suspicion is not None and not reverse:
                lost = _boundary.find_suspect(runtime.suspicion, instance, [args[k] for k in interface.templates])
            if context.timings is None:
                if lost is None:
                    self._offer(interface, instance, program, is_method, args)
                numbers = program.launch(scalars, reverse)
            else:
                with context.timings.launch(runtime, name, reverse):
                    numbers = program.launch(scalars, reverse)
            context.lender.end_launch()
            _core.note_launch(instance.captured)
            if lost and runtime.tracks:
                numbers = _boundary.cut_outputs(runtime, program, numbers, lost)
            if instance.written and runtime.suspicion is not None and runtime.has_cuts:
                _boundary.taint_outputs(runtime, program, [args[interface.arrays[k]] for k in instance.written])
        return None if numbers is None else _structs.shaped_like(instance.result, iter(numbers))

    def _offer(
        self, interface: _Interface, instance: Instance, program: _core.Program, is_method: bool, args: tuple[Any, ...]
    ) -> None:
        """Lets later calls like this one run no Python code, if they are simple enough."""
        if not interface.only_scalars or interface.count < 0 or np.ndarray in map(type, args):
            return
        arrays = [args[k] for k in interface.arrays]
        templates = [args[k] for k in interface.templates]
        if arrays and not instance.retain(program, arrays, templates):
            return
        if instance.result is not None and not _scalars.is_scalar(instance.result):
            return
        for value in templates:
            if type(value) not in (int, float, bool) and template_key("", value, []) != id(value):
                return
        in_key = [k not in interface.values for k in range(len(args))]
        lacks_gradients = bool(instance.lacking_fields or instance.lacking_arrays)
        self._remember(program, is_method, args, in_key, lacks_gradients, instance.captured)


def kernel(fn: Callable[..., Any]) -> Kernel:
    """Makes a function a kernel: it is compiled at its first call, and its outermost `for` loops run in parallel."""
    return Kernel(fn)


def data_oriented(cls: _Class) -> _Class:
    """Marks a class whose methods are kernels. They are compiled for each object, and follow its attributes."""
    cls._data_oriented = True  # type: ignore[attr-defined]
    return cls
