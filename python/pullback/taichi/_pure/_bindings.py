"""Puts back the fields that a program has swapped between its names, as double buffering does."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from pullback.taichi._fields._field import Field
from pullback.taichi._tracking._known import is_library

_MAX_DEPTH = 6
_MAX_MEMBERS = 1000

# How to read a name, how to bind it, and its value.
_Binding = tuple[Callable[[], Any], Callable[[Any], None], Any]


def _members(holder: Any, keys: Any) -> Iterator[_Binding]:
    for key in keys:
        yield functools.partial(operator.getitem, holder, key), functools.partial(holder.__setitem__, key), holder[key]


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def _bindings_in(value: Any) -> Iterator[_Binding]:
    if isinstance(value, list | dict):
        if len(value) <= _MAX_MEMBERS:
            yield from _members(value, list(value) if isinstance(value, dict) else range(len(value)))
    elif isinstance(value, types.FunctionType):
        if is_library(value.__code__):
            return
        yield from _members(value.__globals__, _names_in(value.__code__) & value.__globals__.keys())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                read = functools.partial(getattr, cell, "cell_contents")
                yield read, functools.partial(setattr, cell, "cell_contents"), read()
    elif not isinstance(value, type | types.ModuleType) and not type(value).__module__.startswith("pullback."):
        yield from _bindings_in(getattr(value, "__dict__", {}))


def _parts_of(value: Any) -> tuple[Any, ...]:
    """Those that cannot be bound anew."""
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    return value[:_MAX_MEMBERS] if isinstance(value, tuple) else ()


@contextlib.contextmanager
def restoring_bindings(root: object) -> Iterator[None]:
    """For the globals, cells, attributes and entries that hold a field and can be reached from `root`."""
    bindings, seen, level = [], {}, [root]
    for _ in range(_MAX_DEPTH):
        values, level = level, []
        for value in values:
            if id(value) in seen or isinstance(value, int | float | str):
                continue
            seen[id(value)] = value
            level += _parts_of(value)
            for binding in _bindings_in(value):
                if isinstance(binding[2], Field):
                    bindings.append(binding)
                else:
                    level.append(binding[2])
    fields = {id(field) for _, _, field in bindings}
    try:
        yield
    finally:
        for read, bind, field in bindings:
            with contextlib.suppress(LookupError, ValueError):
                if read() is not field and id(read()) in fields:
                    bind(field)
