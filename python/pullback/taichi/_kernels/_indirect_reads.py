"""What plain Python may read when a kernel calls it while compiling.

Its reads cannot be watched, so they are worked out from its code: the globals and cells that it names, and on every
object that it can reach, the attributes that it names. That errs towards compiling again.
"""

from __future__ import annotations

import dis
import functools
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from pullback.taichi._kernels._captures import MISSING, Captured, Captures, inherited, is_sealed
from pullback.taichi._values._matrix import Matrix
from pullback.taichi._values._structs import Struct

_LIBRARIES = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen ")
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
# What Python calls on an object without naming it.
_CONVERSIONS = ("__iter__", "__bool__", "__float__", "__index__")
_IMPLICIT = (*_CONVERSIONS, "__call__", "__init__", "__post_init__", "__getitem__", "__len__")
_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]


class Reads(Captures):
    """The captures of a translation, with those of the Python that it runs."""

    def __init__(self, kernel: types.FunctionType, templates: list[tuple[str, object]]) -> None:
        super().__init__(kernel.__name__, templates)
        self._home = _package(kernel)
        self._reached: dict[int, object] = {}
        self._objects: list[object] = []
        self._names = dict.fromkeys(_IMPLICIT)
        self._pending: list[object] = []

    def getattr(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        if not self.attribute(owner, name, value):
            self.follow_attribute(owner, name)
        return value

    def getitem(self, owner: Any, key: Any) -> Any:
        value = owner[key]
        if not self.item(owner, key, value):
            self.follow(owner)
        return value

    def use(self, value: Any) -> None:
        """Anything may be done with `value`, such as iterating over it."""
        self.whole(value)
        if (id(value) in self._holders or id(value) in self._templates) and not isinstance(value, Matrix | Struct):
            if any(isinstance(inherited(type(value), name), types.FunctionType) for name in _CONVERSIONS):
                self.follow(value)

    def before_call(self, function: Any, args: list[Any], kwargs: dict[str, Any], is_pure: bool) -> None:
        if function is len and len(args) == 1:
            self.length(args[0])
        elif (function is getattr or function is hasattr) and len(args) >= 2:
            if not self.attribute(args[0], args[1], getattr(args[0], args[1], MISSING)):
                self.follow_attribute(args[0], args[1])
            self.use(getattr(args[0], args[1], None) if function is getattr else None)
        elif is_pure:
            self.follow(*(arg for arg in [*args, *kwargs.values()] if isinstance(arg, _CALLBACKS)))
        else:
            self.follow(function, *args, *kwargs.values())

    def follow(self, *values: object) -> None:
        """Plain Python is about to be given these, or is one of them."""
        self._pending += values
        while self._pending:
            value = self._pending.pop()
            if id(value) not in self._reached:
                self._reached[id(value)] = value
                self._enter(value)

    def follow_attribute(self, owner: object, name: str) -> None:
        self._learn(name)
        self.follow(owner)

    def _enter(self, value: Any) -> None:
        self.whole(value)
        if isinstance(value, str) and "getattr" in self._names:
            self._learn(value)
        elif isinstance(value, list | tuple | set | frozenset):
            self._pending += value
        elif isinstance(value, dict):
            self._pending += value.values()
        elif isinstance(value, types.MethodType):
            self._pending += value.__self__, value.__func__
        elif isinstance(value, functools.partial):
            self.defaults(value)
            self._pending += value.func, value.args, value.keywords
        elif is_sealed(value) or isinstance(value, Matrix | Struct):
            return
        elif isinstance(value, types.FunctionType):
            self._enter_function(value)
        if type(value).__module__ != "builtins" or isinstance(value, type | types.ModuleType):
            self._objects.append(value)
            for name in list(self._names):
                self._read(value, name)

    def _enter_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if code.co_filename.startswith(_LIBRARIES) and _package(function) != self._home:
            # A decorator's wrapper may stand for the user's function.
            self._pending.append(getattr(function, "__wrapped__", None))
            return
        self.defaults(function)
        self._pending += function.__defaults__, function.__kwdefaults__
        self._pending += [self.name(function, name) for name in code.co_freevars]
        for instruction in _instructions(code):
            if instruction.opname == "LOAD_GLOBAL":
                self._pending.append(self.name(function, instruction.argval))
            if instruction.opname in _ATTRIBUTE_READS or instruction.argval == "getattr":
                self._learn(instruction.argval)
        if "getattr" in code.co_names:
            for text in [*code.co_consts, *self._reached.values()]:
                if isinstance(text, str):
                    self._learn(text)

    def _learn(self, name: str) -> None:
        if name not in self._names:
            self._names[name] = None
            for owner in self._objects:
                self._read(owner, name)

    def _read(self, owner: object, name: str) -> None:
        found = self.stored_attribute(owner, name)
        if found is MISSING:
            found = inherited(owner, name)
            if found is MISSING and name not in _IMPLICIT:
                found = inherited(owner, "__getattr__")
        self._pending.append(found.fget if isinstance(found, property) else found)

    def finish(self) -> Captured:
        while computed := self.drop_unsteady():
            for owner, name in computed:
                self.follow_attribute(owner, name)
        return super().finish()
