"""The Python values that a translation reads from outside, as guards that each launch checks."""

from __future__ import annotations

import collections
import dataclasses
import enum
import operator
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pullback import _core
from pullback._core import Read, Test
from pullback.taichi._base import _external_arrays, _state
from pullback.taichi._base._ownership import watch
from pullback.taichi._kernels import _printing
from pullback.taichi._tracking._suspicion import Suspicion
from pullback.taichi._tracking._tracked import is_live
from pullback.taichi._values import _scalars
from pullback.taichi._values._annotations import MatrixType
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._references import Inlined
from pullback.taichi._values._structs import Struct

MISSING: Any = object()

_OTHER_CONSTANTS = (str, bytes, complex, range, np.dtype, np.generic, MatrixType, types.NoneType, types.EllipsisType)
_COLLECTIONS: tuple[type[Any], ...] = (
    set,
    frozenset,
    collections.deque,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_CONTAINERS = (list, tuple, dict, np.ndarray, Matrix, Struct, *_COLLECTIONS)
_FIXED_PACKAGES = ("pullback", "numpy", "math")
_PLAIN_LOOKUPS: list[object] = [kind.__getattribute__ for kind in (object, types.ModuleType, types.SimpleNamespace)]
_METHODS = (Inlined, types.FunctionType, staticmethod, classmethod)
_DEFINITIONS = (type, types.FunctionType, types.ModuleType)
_WATCHED = (Test.identical, Test.of_type)
_BUILTIN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


def is_number(value: object) -> bool:
    """Every number that is compiled into a kernel, captured or as a template, is admitted here."""
    if is_live(value):
        raise _core.GradientError(
            "a kernel cannot capture a number with a derivative, or take one as a template, since that would compile "
            "it in as a constant; pass it as an argument, or use ti.ad.constant(number)"
        )
    return isinstance(value, _scalars.NUMBERS)


def _is_constant(value: object) -> bool:
    return is_number(value) or isinstance(value, _OTHER_CONSTANTS)


def _is_key(key: object) -> bool:
    """Whether a guard can keep it without keeping any of the user's objects alive."""
    if type(key) is slice:
        key = key.start, key.stop, key.step
    if type(key) is tuple:
        return all(map(_is_key, key))
    return type(key) in (int, float, bool) or isinstance(key, (np.generic, *_OTHER_CONSTANTS))


def _is_fixed_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _FIXED_PACKAGES


def is_sealed(value: object) -> bool:
    """Whether all that a kernel can learn from it follows from its identity, as for a field."""
    if isinstance(value, Matrix | Struct):
        return False
    if isinstance(value, enum.Enum | types.BuiltinFunctionType | np.ufunc) or _is_fixed_module(value):
        return True
    module = (value if isinstance(value, type | types.FunctionType) else type(value)).__module__
    return str(module).partition(".")[0] == "pullback"


def inherited(owner: object, name: str) -> Any:
    """What the class has for `name`, unbound."""
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def own_attributes(owner: object) -> Mapping[str, Any]:
    has_dict = type(owner).__dictoffset__ != 0 and not isinstance(owner, type)
    return object.__getattribute__(owner, "__dict__") if has_dict else {}


def _values_of(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping.values())


_BYTES_OF, _LIST_OF = operator.methodcaller("tobytes"), operator.methodcaller("tolist")


def _parts_of(value: Any) -> Iterator[tuple[Read, Any, Any]]:
    """How to read each part of a container, and the part."""
    if isinstance(value, list | tuple):
        yield from ((Read.element, k, member) for k, member in enumerate(value))
    elif isinstance(value, Matrix):
        yield Read.slot, vars(Matrix)["_entries"], value._entries
        yield Read.slot, vars(Matrix)["_shape"], value._shape
        if type(value._entries) is not list:
            yield Read.call, Matrix.to_list, value.to_list()
    elif isinstance(value, Struct):
        yield Read.slot, vars(Struct)["_members"], value._members
        if type(value._members) is not dict:
            yield Read.call, Struct.to_dict, Struct.to_dict(value)
    elif isinstance(value, dict):
        yield from ((Read.call, how, how(value)) for how in (tuple, _values_of))
    elif isinstance(value, _COLLECTIONS):
        yield Read.call, tuple, tuple(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from ((Read.attribute, name, getattr(value, name)) for name in ("shape", "dtype"))
        yield Read.call, _BYTES_OF, value.tobytes()
    elif isinstance(value, np.ndarray) or _external_arrays.is_tensor(value):
        yield Read.call, _LIST_OF, value.tolist()


@dataclasses.dataclass(eq=False)
class _Guard:
    holder: _Guard | None
    read: Read
    key: Any
    test: Test
    expected: Any
    value: Any
    label: str
    position: tuple[str, int]
    is_whole: bool = False
    is_dropped: bool = False


@dataclasses.dataclass(frozen=True)
class Capture:
    name: str
    position: tuple[str, int]
    is_constant: bool
    # Whether the program keeps this very object, rather than working it out when it is asked.
    is_stored: bool


class Captured(_core.Guards):
    """What remains of a translation's reads. It refers to none of the user's objects."""

    def __init__(self, kernel: str) -> None:
        super().__init__()
        self.kernel = kernel
        # One for each guard.
        self.captures: list[Capture] = []
        # By id, the fields, functions and other objects that must be the very same.
        self.identities: dict[int, weakref.ref[Any]] = {}

    def can_hold(self) -> bool:
        return all(alive() is not None for alive in self.identities.values())

    def find_suspect(self, suspicion: Suspicion) -> str | None:
        """The error for a captured float or array that may be made from a stripped value."""
        pairs = zip(self.captures, self.values(), strict=True)
        reasons = (suspicion.judge_captured(value, each.name, self.kernel) for each, value in pairs if each.is_stored)
        return next(filter(None, reasons), None)

    def changes(self) -> list[Capture]:
        return [self.captures[k] for k in self.failures()]


class Captures:
    """Notes the reads of one translation.

    Of a container or an object, only the parts that are read are guarded, so that a frame counter beside a time step
    compiles nothing. One that is put to any other use is guarded as a `whole`.
    """

    def __init__(self, kernel: str, templates: list[tuple[str, object]]) -> None:
        self._kernel = kernel
        self._templates = {id(value): name for name, value in templates}
        self._guards: dict[tuple[Any, ...], _Guard] = {}
        # By id, the first guard that reached each holder. A property may make a new one at each read.
        self._holders: dict[int, _Guard] = {}
        self._alive: list[object] = []
        # The ids of the containers whose parts are being guarded.
        self._open: set[int] = set()

    @staticmethod
    def _position() -> tuple[str, int]:
        return ("", 0) if _state.current.build is None else _state.current.build.position

    def _add(
        self, holder: _Guard | None, read: Read, key: Any, test: Test, expected: Any, value: Any, label: str
    ) -> _Guard:
        guard = _Guard(holder, read, key, test, expected, value, label, self._position())
        place = holder or id(value), read, repr(key) if read is Read.item else key
        return self._guards.setdefault((*place, test, id(expected) if test in _WATCHED else None), guard)

    def _expect(self, holder: _Guard, read: Read, key: Any, value: Any, label: str) -> _Guard:
        if value is MISSING:
            return self._add(holder, read, key, Test.absent, None, None, label)
        if _is_constant(value):
            return self._add(holder, read, key, Test.equal, value, value, label)
        if is_sealed(value):
            return self._add(holder, read, key, Test.identical, value, value, label)
        test, expected = (Test.identical, value) if isinstance(value, _DEFINITIONS) else (Test.of_type, type(value))
        first = self._holders.get(id(value))
        if first is None:
            guard = self._holders[id(value)] = self._add(holder, read, key, test, expected, value, label)
            self._alive.append(value)
            return guard
        if (first.holder, first.read) == (holder, read) and (first.key is key or repr(first.key) == repr(key)):
            return first
        is_value = isinstance(value, _CONTAINERS if self._open else (tuple, Matrix))
        if not is_value or id(value) in self._open:
            self._add(holder, read, key, Test.alias, first, value, label)
            return first
        # Such values are shared by chance, and an equal one will do.
        guard = self._add(holder, read, key, test, expected, value, label)
        self._guard_whole(guard, value)
        return guard

    def _holder(self, owner: Any) -> _Guard | None:
        """An object that no guard has reached, such as a template, becomes a root."""
        if id(owner) in self._holders:
            return self._holders[id(owner)]
        if _is_constant(owner) or isinstance(owner, _CONTAINERS) or is_sealed(owner):
            return None
        if type(owner).__weakrefoffset__ == 0 and id(owner) not in self._templates:
            return None
        label = self._templates.get(id(owner)) or type(owner).__name__
        self._holders[id(owner)] = self._add(None, Read.root, None, Test.present, owner, owner, label)
        return self._holders[id(owner)]

    def name(self, function: types.FunctionType, name: str) -> Any:
        """Notes a global or a cell of `function`, and gives its value. Built-in names are taken to stay."""
        cells = function.__code__.co_freevars
        if name not in cells:
            value = function.__globals__.get(name, MISSING)
        else:
            try:
                value = (function.__closure__ or ())[cells.index(name)].cell_contents
            except ValueError:
                value = MISSING
        if value is MISSING or is_sealed(function) or _is_fixed_module(value):
            return value
        holder = self._holders.get(id(function.__globals__)) if name not in cells else None
        if holder is None:
            holder = self._holder(function)
            assert holder is not None
            if name in cells:
                self._expect(holder, Read.cell, cells.index(name), value, name)
                return value
            holder = self._add(holder, Read.globals, None, Test.present, None, function.__globals__, "globals()")
            self._holders[id(function.__globals__)] = holder
        self._expect(holder, Read.entry, name, value, name)
        return value

    def defaults(self, function: Any) -> None:
        """Notes the arguments that a function or a `functools.partial` brings along, where they can change."""
        is_function = isinstance(function, types.FunctionType)
        for name in ("__defaults__", "__kwdefaults__") if is_function else ("args", "keywords"):
            given = getattr(function, name) or ()
            for key, member in given.items() if isinstance(given, dict) else enumerate(given):
                if not (_is_constant(member) or is_sealed(member)) and (holder := self._holder(function)):
                    self._expect(holder, Read.attribute, name, given, holder.label)
                    self.item(given, key, member)

    def stored_attribute(self, owner: Any, name: str) -> Any:
        """Notes an attribute that no code computes, and gives it: a method unbound, and any other as `MISSING`."""
        holder = self._holder(owner)
        if holder is None:
            return MISSING
        label, found = f"{holder.label}.{name}", inherited(owner, name)
        is_class = isinstance(owner, type)
        if isinstance(found, types.MemberDescriptorType) and "__slots__" in vars(found.__objclass__) and not is_class:
            value = getattr(owner, name, MISSING)
            self._expect(holder, Read.slot, found, value, label)
            return value
        if hasattr(type(found), "__set__"):
            return MISSING
        own = own_attributes(owner).get(name, MISSING)
        is_stored = found is not MISSING and (isinstance(found, _METHODS) or not hasattr(type(found), "__get__"))
        if own is MISSING and not is_stored:
            return MISSING
        if type(owner).__dictoffset__ != 0 and not is_class:
            attributes = self._add(holder, Read.dict, None, Test.present, None, None, label)
            self._expect(attributes, Read.entry, name, own, label)
        if own is not MISSING:
            return own
        guard = self._expect(holder, Read.inherited, name, found, label)
        if isinstance(found, staticmethod | classmethod):
            self._expect(guard, Read.slot, inherited(found, "__func__"), found.__func__, label)
            return found.__func__
        return found

    def attribute(self, owner: Any, name: str, value: Any) -> bool:
        """Notes that `owner.name` gave `value`. False if code computed it, in a way that a guard cannot repeat."""
        holder = self._holder(owner)
        if holder is None:
            return True
        is_builtin_method = isinstance(value, _BUILTIN_METHODS) and value.__self__ is owner
        # Some of a tensor's methods are written in Python, and they read its numbers all the same.
        is_tensor_method = isinstance(value, types.MethodType) and _external_arrays.is_tensor(owner)
        reads_all = is_tensor_method or (is_builtin_method and not isinstance(owner, types.ModuleType))
        if isinstance(owner, Matrix | Struct) or reads_all:
            self.whole(owner)
            return True
        is_plain = isinstance(owner, type) or type(owner).__getattribute__ in _PLAIN_LOOKUPS
        if (is_plain or isinstance(value, Inlined | types.MethodType)) and self.stored_attribute(
            owner, name
        ) is not MISSING:
            return True
        if isinstance(getattr(inherited(owner, name), "fget", None), Inlined):
            return True
        return self._computed(holder, Read.attribute, name, value, f"{holder.label}.{name}")

    def _computed(self, holder: _Guard, read: Read, key: Any, value: Any, label: str) -> bool:
        if _printing.holds_run_time_value(value) or (isinstance(value, Inlined) and read is Read.attribute):
            return False
        self._expect(holder, read, key, value, label)
        return True

    def item(self, owner: Any, key: Any, value: Any) -> bool:
        """As `attribute`, for `owner[key]`."""
        holder = self._holder(owner)
        if holder is None or isinstance(inherited(type(owner), "__getitem__"), Inlined):
            return True
        if not _is_key(key) or isinstance(owner, Matrix | Struct):
            self.whole(owner)
            return isinstance(owner, _CONTAINERS)
        label = f"{holder.label}[{key!r}]"
        if type(owner) in (list, tuple) and type(key) is int:
            self._expect(holder, Read.element, key, value, label)
        elif type(owner) is dict:
            self._expect(holder, Read.entry, key, value, label)
        else:
            return self._computed(holder, Read.item, key, value, label)
        return True

    def length(self, owner: Any) -> None:
        if (holder := self._holder(owner)) is None:
            return
        if isinstance(owner, list | tuple):
            self._add(holder, Read.holder, None, Test.of_length, len(owner), None, holder.label)
        else:
            self._expect(holder, Read.call, len, len(owner), f"len({holder.label})")

    def whole(self, value: Any) -> None:
        if id(value) in self._holders:
            self._guard_whole(self._holders[id(value)], value)

    def _guard_whole(self, guard: _Guard, value: Any) -> None:
        if guard.is_whole or guard.test in (Test.equal, Test.identical) or guard.read is Read.root:
            return
        guard.is_whole = True
        if isinstance(value, list | tuple):
            self._add(guard, Read.holder, None, Test.of_length, len(value), None, guard.label)
        elif not (isinstance(value, _CONTAINERS) or _external_arrays.is_tensor(value)):
            self._add(guard, Read.holder, None, Test.identical, value, value, guard.label)
        self._open.add(id(value))
        for read, key, part in _parts_of(value):
            self._guard_whole(self._expect(guard, read, key, part, guard.label), part)
        self._open.discard(id(value))

    def _compile(self) -> tuple[Captured, list[_Guard]]:
        compiled = Captured(self._kernel)
        numbers: dict[_Guard, int] = {}
        for guard in self._guards.values():
            needed = [guard.holder, guard.expected if guard.test is Test.alias else None]
            if guard.is_dropped or any(other is not None and other not in numbers for other in needed):
                continue
            is_watched = guard.read is Read.root or guard.test in _WATCHED
            compiled.add(
                -1 if guard.holder is None else numbers[guard.holder],
                guard.read,
                guard.key,
                guard.test,
                numbers[guard.expected] if guard.test is Test.alias else guard.expected,
                watch(guard.expected) if is_watched else None,
            )
            is_constant = guard.test is Test.equal and guard.expected is not None
            is_stored = guard.read not in (Read.attribute, Read.item, Read.call) and (
                guard.holder is None or compiled.captures[numbers[guard.holder]].is_stored
            )
            compiled.captures.append(Capture(guard.label, guard.position, is_constant, is_stored))
            if guard.test is Test.identical:
                compiled.identities[id(guard.expected)] = watch(guard.expected)
            numbers[guard] = len(numbers)
        return compiled, list(numbers)

    def drop_unsteady(self) -> list[tuple[Any, str]]:
        """Drops the guards that fail already, which would compile the kernel again at every launch.

        The translation itself has changed such a value, or code makes a new one each time. Gives each object with an
        attribute of that kind, and the attribute's name.
        """
        compiled, guards = self._compile()
        computed = []
        for failure in compiled.failures():
            guard = guards[failure]
            guard.is_dropped = True
            while guard.holder is not None and guard.read not in (Read.attribute, Read.item):
                guard = guard.holder
            if guard.holder is not None:
                computed.append((guard.holder.value, guard.key if guard.read is Read.attribute else "__getitem__"))
        return computed

    def finish(self) -> Captured:
        return self._compile()[0]
